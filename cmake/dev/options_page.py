"""Prints docs/options.md, from the help of the programs on PATH."""

import re
import subprocess

OPENING = """# Options

This page lists every option of every command. It is the text that `--help` prints. `./dev options` writes it, so
change the program and not this page. [Commands](commands.md) explains the exit codes and the environment variables.
"""


def help_of(command: str) -> str:
    text = subprocess.run([*command.split(), "--help"], check=True, capture_output=True, text=True).stdout
    return "".join(line.rstrip() + "\n" for line in text.splitlines())


def main() -> None:
    names = re.findall(r"^  (\w+)  ", help_of("gputrain"), re.M)
    print(OPENING, end="")
    for command in [*(f"gputrain {name}" for name in names), "gputrain-train", "gputrain-finetune"]:
        print(f"\n## {command}\n\n```\n{help_of(command)}```")


if __name__ == "__main__":
    main()
