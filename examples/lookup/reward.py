"""The quickstart's reward."""

import re


def right_number(completion: str, answer: str, truncated: bool) -> float:
    """1 for an answer that ends in time and whose only number is the right one."""
    return float(not truncated and re.findall(r"\d+", completion) == [answer])
