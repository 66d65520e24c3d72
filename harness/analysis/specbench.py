"""Answer files in Spec-Bench's format, for its own scripts to score."""

import json
import re
import uuid

import pandas as pd

# Spec-Bench numbers MT-Bench's questions from 81, ten to a category. Its scripts form the group `mt_bench`
# from these names, so an answer must carry them.
_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


def answers(cell: str, requests: pd.DataFrame, rounds: pd.DataFrame, timestamp: float) -> str:
    """One cell's JSONL: a line for each conversation, and in it a choice for each repeat."""
    emitted = (
        rounds.sort_values("round").groupby(["prompt_id", "repeat", "turn"])["emitted"].agg(list).to_dict()
    )
    conversations: dict[str, dict[int, list]] = {prompt_id: {} for prompt_id in requests["prompt_id"]}
    for turn in requests.fillna({"output_text": ""}).sort_values(["repeat", "turn"]).itertuples():
        conversations[turn.prompt_id].setdefault(turn.repeat, []).append(turn)
    lines = []
    for prompt_id, repeats in conversations.items():
        choices = []
        for repeat, turns in repeats.items():
            steps = [emitted.get((prompt_id, repeat, turn.turn), []) for turn in turns]
            choices.append(
                {
                    "index": repeat,
                    "turns": [turn.output_text for turn in turns],
                    "decoding_steps": [len(lengths) for lengths in steps],
                    "new_tokens": [turn.output_tokens for turn in turns],
                    "wall_time": [turn.prefill_s + turn.decode_s for turn in turns],
                    "accept_lengths": [length for lengths in steps for length in lengths],
                }
            )
        question_id = int(prompt_id) if re.fullmatch("0|[1-9][0-9]{0,17}", prompt_id) else prompt_id
        answer = {
            "question_id": question_id,
            "category": _category(question_id, turns[0].category),
            "answer_id": uuid.uuid5(uuid.NAMESPACE_OID, f"{cell}/{prompt_id}").hex,
            "model_id": cell,
            "choices": choices,
            "tstamp": timestamp,
        }
        lines.append(json.dumps(answer) + "\n")
    return "".join(lines)


def _category(question_id: int | str, category: str) -> str:
    if category == "mt_bench" and isinstance(question_id, int) and 81 <= question_id <= 160:
        return _MT_BENCH[(question_id - 81) // 10]
    return category
