"""Launch scripts. The reference is bash itself, run on these harmless ones with a python3 that prints its arguments."""

import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steadyrl
from steadyrl.audit.configs.shell.script import Script
from steadyrl.audit.configs.source import Disk
from steadyrl.core.errors import InputError

VERL = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.actor.use_dynamic_bsz=True"
SCRIPTS = [
    'A=4  # four\nA=8\npython3 a=$A b=${A}x \'c=$A\' "d=$A $A" e=\\$A f="\\"q\\"" \'\' ""',
    'python3 --name=\'x.yaml\'\\\n    a=1 \\\n\tb=[1,2] c=\'["a", "b"]\' \\\n    +d={x:1} $@ "$@" 2>&1 | cat',
    'python3 ${X:-3} ${Y:=5} $Y ${X-no} ${Y:+set} ${X:+set} "${Z:-"${Y}/a b"}" ${Z:-a b}',
    "a=7; b=2; python3 $((a * b + 1)) $(( (a + b) / 4 )) $((-a / b)) $((a % b)) $(($a ** 2)) $((a > b ? a : b))",
    'D=(\n  a=1 # one\n  "b=2 3"\n)\nD+=(c=4)\nE=()\npython3 "${D[@]}" ${D[@]} "${E[@]}" ${#D[@]} ${D[2]} "${D[*]}"',
    'A="x.a=1 \\\n  x.b=2"\nA="$A x.c=3"\nA+=" z=4"\npython3 $A ${A//x./y.} "${A:2:3}"',
    "P=/a/b/c.tar.gz; python3 ${P##*/} ${P%.*} ${P%%.*} ${P#/a} ${P/b/x} ${P^^} $(basename $P .gz) `dirname $P`",
    'm=b\nif [ "$m" = a ]; then n=1\nelif [[ $m == b* && -z "$U" ]]; then n=2\nelse n=3\nfi\npython3 $n',
    "n=3; [ $n -gt 2 ] && k=big || k=small; [ ! $n -eq 3 ] && k=no; (( n < 2 )) && k=no; python3 $k",
    "m=fsdp\ncase $m in\n  megatron) n=1;;\n  fsdp|fsdp2) n=2;;\n  *) n=3;;\nesac\npython3 $n",
    'go() {\n  local n=$1\n  shift\n  python3 n=$n "$@" $#\n}\nfor size in 8 "1 6"; do go "$size" a b; done',
    'export A=1 B=2\n(A=5)\nunset B\nC=9 python3 $A ${B:-gone} ${C:-none}\neval "python3 x=$A"',
    "cat > /dev/null <<EOF\npython3 not this\nEOF\n# python3 nor this\npython3 a#b $(expr 6 \\* 7) $(echo 1 2)",
    "echo 'N=12' > /dev/null\nsource ./common.sh\npython3 $N ${1:-first}",
]
PRINTER = "python3() { for word in \"$@\"; do printf '%s\\0' \"$word\"; done; printf '\\1'; }\nset -f\n"
WORD_PARTS = [
    "-",
    "=",
    " ",
    "\\\n ",
    "$A",
    "${B}",
    '"$A"',
    "'$B'",
    '"${C[@]}"',
    "${C[@]}",
    "${U:-$A}",
    "$((2*3))",
    '""',
]
NOISE = [*"\"'`\\\n ;|&(){}[]#<=", "$", "${A", "$(", "$((", "A=", "if ", "then ", "fi", "é", VERL, ":", "/"]


def ours(text):
    commands = Script(Disk(), "run.sh", {}).follow(text)
    return [[word.text for word in one.words[1:]] for one in commands if one.words and one.words[0].text == "python3"]


def bashs(text):
    out = subprocess.check_output(["bash", "-c", PRINTER + text], text=True, env={"PATH": "/usr/bin:/bin"})
    return [call.split("\0")[:-1] for call in out.split("\1")[:-1]]


@pytest.mark.parametrize("text", SCRIPTS, ids=range(len(SCRIPTS)))
def test_the_arguments_are_those_that_bash_passes(text):
    Path("common.sh").write_text("N=12\n")
    assert ours(text) == bashs(text) != []


@settings(max_examples=100)
@given(st.lists(st.sampled_from(WORD_PARTS)))
def test_any_mix_of_quotes_and_expansions_is_split_as_bash_splits_it(parts):
    text = "A=' p q '; B=; C=(r 's t')\npython3 x " + "".join(parts)
    assert ours(text) == bashs(text)


def check(text, *overrides, **options):
    Path("run.sh").write_bytes(text.encode())
    return steadyrl.check("run.sh", overrides, **options)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_value_is_placed_where_it_is_written(newline):
    lines = ["bsz=512", "ARGS=(", "  data.train_batch_size=$bsz", "  actor_rollout_ref.rollout.n=4", ")"]
    lines += [f'{VERL} "${{ARGS[@]}}" \\', "  trainer.nnodes=1 \\", "  trainer.nnodes=$((1 + 1))"]
    figures = check(newline.join(lines), "trainer.n_gpus_per_node=4").explanations[0].figures
    found = {one.key: (one.value, str(one.origin)) for figure in figures for one in figure.inputs}
    assert found["data.train_batch_size"] == (512, "run.sh:1")
    assert found["actor_rollout_ref.rollout.n"] == (4, "run.sh:4")
    assert found["trainer.nnodes"] == (2, "run.sh:8")
    assert found["trainer.n_gpus_per_node"] == (4, "override")
    assert found["actor_rollout_ref.actor.ppo_mini_batch_size"] == (256, "default")


@pytest.mark.parametrize(
    ("setup", "fix"),
    [
        ("N=$((SIZE * 2))", "--var SIZE=VALUE"),
        ("N=$(touch made; nproc)", "data.train_batch_size=VALUE"),
        ("N=512; if [ -f /somewhere ]; then N=256; fi", "data.train_batch_size=VALUE"),
        ("N=512; while true; do N=$((N * 2)); touch made; done", "data.train_batch_size=VALUE"),
    ],
)
def test_what_cannot_be_known_is_unknown_and_nothing_is_run(setup, fix, monkeypatch):
    monkeypatch.setenv("SIZE", "128")
    text = f"{setup}\n{VERL} data.train_batch_size=$N actor_rollout_ref.rollout.n=2"
    checked = check(text)
    assert (checked.ok, checked.plan["prompts_per_step"], checked.plan["clip_low"]) == (True, None, 0.2)
    assert [fix in finding.fix for finding in checked.findings if finding.rule == "unknown-value"] == [True]
    assert not Path("made").exists()
    assert check(text, "data.train_batch_size=512").plan["rollouts_per_step"] == 1024
    assert "SIZE" not in setup or check(text, variables={"SIZE": "256"}).plan["rollouts_per_step"] == 1024


def test_a_comment_after_a_backslash_ends_the_command_and_is_pointed_out():
    checked = check(f"{VERL} \\  # why not\n  data.train_batch_size=256")
    assert checked.plan["prompts_per_step"] == 1024
    assert [(one.file, one.line) for one in checked.findings if one.rule == "lost-arguments"] == [("run.sh", 2)]


def test_a_base_file_is_found_from_a_folder_above_the_script():
    Path("repo/examples/more").mkdir(parents=True)
    Path("repo/examples/config.yaml").write_text("data: {rollout_batch_size: 256}\nworker: {rollout: {n: 5}}")
    script = Path("repo/examples/more/run.sh")
    script.write_text(
        "python -m verl.trainer.main config=examples/config.yaml worker.rollout.val_override_config='{\"n\":16}'"
    )
    checked = steadyrl.check(script)
    assert (checked.framework, checked.plan["rollouts_per_step"]) == ("easyr1", 1280)
    assert [one.file for one in steadyrl.check("repo").explanations] == [str(script)]
    Path("repo/examples/config.yaml").unlink()
    assert (steadyrl.check(script).ok, steadyrl.check(script).plan["rollouts_per_step"]) == (True, None)


def test_a_hydra_config_of_ones_own_under_ray():
    Path("conf").mkdir()
    Path("conf/mine.yaml").write_text("defaults: [ppo_megatron_trainer, _self_]\ndata: {train_batch_size: 256}")
    text = 'DIR="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\nray job submit --no-wait -- '
    text += f"{VERL} --config-path=$DIR/conf --config-name mine "
    text += "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=4"
    figures = {figure.name: figure.value for figure in check(text).explanations[0].figures}
    assert (figures["prompts_per_step"], figures["data_parallel_ranks"]) == (256, 2)


@pytest.mark.parametrize(
    ("command", "framework", "rollouts"),
    [
        ("accelerate launch --config_file zero.yaml src/grpo.py --config trl.yaml", "trl", 64),
        ("accelerate launch --config_file zero.yaml --num_processes=3 src/grpo.py --config trl.yaml", "trl", 24),
        ("trl grpo --config trl.yaml --num_processes 2 --per_device_train_batch_size 4 --bf16", "trl", 8),
        ("torchrun --nproc_per_node 2 --nnodes 2 train.py --size 6", "trl", 24),
        ("python train.py", "trl", 2),
        ("uv run examples/run_grpo.py --config nemo.yaml ++grpo.num_prompts_per_step=3", "nemo-rl", 48),
        ("steadyrl train recipe.yaml batch.group_size=3 --resume", "steadyrl", 24),
    ],
)
def test_each_way_of_launching(command, framework, rollouts):
    Path("zero.yaml").write_text("num_processes: 8")
    Path("trl.yaml").write_text("num_generations: 4")
    Path("nemo.yaml").write_text("grpo: {num_prompts_per_step: 2}")
    Path("recipe.yaml").write_text("{model: m, data: d.jsonl, rewards: [math]}")
    Path("train.py").write_text(
        "p = ArgumentParser()\np.add_argument('--size', default=2)\n"
        "GRPOConfig(per_device_train_batch_size=p.parse_args().size, num_generations=2)"
    )
    checked = check(f"python prepare.py\necho {command}\n{command}")
    assert (len(checked.explanations), checked.framework, checked.plan["rollouts_per_step"]) == (1, framework, rollouts)


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; }; f",
        "source run.sh",
        "A=x\n" + "A=$A$A\n" * 60,
        "L='" + "1 " * 100 + "'\nfor a in $L; do for b in $L; do for c in $L; do :; done; done; done",
        "A=" + "${B:-" * 500 + "}" * 500,
        "A=" + "$(echo " * 500 + ")" * 500,
        "if true; then " * 2000 + ":;" + " fi;" * 2000,
    ],
    ids=range(7),
)
def test_a_script_beyond_the_limits_is_refused(text):
    with pytest.raises(InputError, match=r"run\.sh.*(over|more than)"):
        check(text)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(NOISE)))
def test_no_script_raises_anything_else(parts):
    with suppress(InputError):
        assert check("".join(parts)).explanations
