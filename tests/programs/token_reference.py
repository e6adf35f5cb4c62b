"""Reads cases as JSON, and prints what the preparation step and transformers make of each.

One process serves all cases, since importing transformers takes seconds.
"""

import json
import sys
from datetime import datetime
from itertools import groupby
from pathlib import Path

sys.dont_write_bytecode = True
sys.path[:0] = [str(Path(__file__).parents[2] / folder) for folder in ("lib/python/gputrain-tokens", "tests/support")]

import prepare_tokens  # noqa: E402
import record_encoder  # noqa: E402
from data_records import BadInput  # noqa: E402
from language_data import read_token_file  # noqa: E402
from safetensors import safe_open  # noqa: E402


def result_of(case):
    model, template = Path(case["model"]), case.get("template") and Path(case["template"])
    record_encoder.BLOCK, record_encoder.CONTEXT = case.get("block", 1 << 18), case.get("context", 1 << 12)
    try:
        prepare_tokens.prepare(Path(case["data"]), model, Path("out.tokens"), template)
    except BadInput as error:
        return {"error": f"{error.message}\n{error.remedy}"}
    tokenizer = prepare_tokens.load_tokenizer(model, template)
    records = []
    for tokens, trained in read_token_file("out.tokens"):
        runs = [
            (flag, [token for token, _ in run]) for flag, run in groupby(zip(tokens, trained), lambda pair: pair[1])
        ]
        spans = [tokenizer.decode(run) for flag, run in runs if flag]
        records.append({"tokens": tokens, "text": tokenizer.decode(tokens), "spans": spans})
    with safe_open("out.tokens", "numpy") as file:
        result = {"records": records, **file.metadata()}
    if "messages" in case:
        day = datetime(2024, 7, 26).strftime
        result["expected"] = tokenizer.apply_chat_template(case["messages"], return_dict=False, strftime_now=day)
    if "text" in case:
        result["expected"] = tokenizer(case["text"]).input_ids + [tokenizer.eos_token_id]
    return result


print(json.dumps([result_of(case) for case in json.load(sys.stdin)]))
