import pytest

from steadyrl.tasks.rewards.builtin import exact_match, math_answer, regex, tag_format


@pytest.mark.parametrize(
    ("completion", "answer", "options", "score"),
    [
        (" Paris\n", "Paris", {}, 1),
        ("paris", "Paris", {}, 0),
        ("paris", ["Lyon", "Paris"], {"ignore_case": True}, 1),
        ("1,000.0", 1000, {}, 1),
        ("7", "007", {}, 0),
        ("Answer: 3. No, Answer: 4.", 4, {"pattern": r"Answer: (\d+)"}, 1),
        ("4", 4, {"pattern": r"Answer: (\d+)"}, 0),
    ],
)
def test_exact_match(completion, answer, options, score):
    assert exact_match(completion, answer, **options) == score


def test_regex():
    assert [regex(text, pattern="a.b") for text in ("xa\nbx", "ab")] == [1, 0]


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ("<think>a\nb</think>\n<answer>c</answer>\n", 1),
        ("<answer>c</answer><think>a</think>", 0),
        ("<think>a</think><answer>c</answer> more", 0),
        ("<think>a</think><answer>c</answer><answer>d</answer>", 0),
        ("<think></answer></think><answer>", 0),
    ],
)
def test_format(completion, score):
    assert tag_format(completion) == score


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        (r"So it is \boxed{0.5}", r"\frac{1}{2}", 1),
        ("She pays 1200 dollars.", "6 * 200 = <<6*200=1200>>1200\n#### 1,200", 1),
        ("She pays 200 dollars.", "6 * 200 = <<6*200=1200>>1200\n#### 1,200", 0),
        ("No idea", 4, 0),
        ("4", "", None),
    ],
)
def test_math(completion, answer, score):
    pytest.importorskip("math_verify")
    assert math_answer(completion, answer) == score
