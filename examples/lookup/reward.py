"""The rewards of the quickstart and of the warm start's example."""

import re


def right_number(completion: str, answer: str, truncated: bool) -> float:
    """1 for an answer that ends in time and whose only number is the right one."""
    return float(not truncated and re.findall(r"\d+", completion) == [answer])


def right_record(completion: str, answer: str) -> float:
    """1 for the right number, in a form that no prompt describes."""
    return float(completion == f"count={answer};")
