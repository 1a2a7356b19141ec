"""What a job gets on a pilot's node, with a real shell running the set-up lines."""

import os
import subprocess

import pytest

from sexton.agent import environment
from sexton.agent.node_environment import NodeEnvironment
from sexton.client.pilot_options import pilot_spec
from sexton.engines import scripts

SYSTEM = "/usr/bin:/bin"
GUARDED = "case :$PATH: in *:/mod/bin:*) ;; *) export PATH=/mod/bin:$PATH;; esac"
# As Environment Modules: to load one that is loaded does nothing.
MODULE = """() { case $1:$LOADEDMODULES in
    load:) export LOADEDMODULES=lab/1 PATH=/x/bin:$PATH CC=cc9;;
    unload:lab/1) unset LOADEDMODULES CC; PATH=${PATH/\\/x\\/bin:};;
esac; }"""


def parse(text):
    """Of NAME=value words. `~` stands for the system's directories."""
    pairs = (word.replace("~", SYSTEM).partition("=") for word in text.split())
    return {name.encode(): value.encode() for name, _, value in pairs}


def on_node(lines, adder, node, monkeypatch):
    """With no `adder`, the node gets nothing of the shell that added the pilot, as under ssh."""
    request = pilot_spec("local", {"setup": lines})
    request.env = parse(f"PATH=~ {adder or ''}") | {b"BASH_FUNC_module%%": MODULE.encode()}
    with monkeypatch.context() as patch:
        patch.setattr(os, "uname", lambda: os.uname_result(("", "login", "", "", "")))
        script = scripts.set_up(request) + "export SEXTON_INHERITED=\n" * (adder is None)
    argv, env = ["bash", "-c", script + "/usr/bin/env -0"], request.env | parse(node)
    printed = subprocess.check_output(argv, env=env, stdin=subprocess.DEVNULL)
    own = dict(each.split(b"=", 1) for each in printed.split(b"\0")[:-1])
    return NodeEnvironment(own, [b"OMP_NUM_THREADS"])


# The set-up lines; the environments of the shell that added the pilot, of the node and of the job's
# submitter; and what the job has. A name without a value must be unset.
CASES = [
    ([], "A=1 B=1 PATH=/a:~", "", "B=2 PATH=/j:~", "A B=2 PATH=/j:~"),
    (["export A=1 B='x'", "C=$(echo 3)"], "A=1 B=x C=3", "", "A=2 C=4", "A=1 B=x C=3"),
    (["export A=${A:-1}", "false && export B=3; :"], "A=1 B=1", "", "A=2 B=2", "A=2 B=2"),
    (["unset A B"], "A=1", "", "A=2 B=2 C=2", "A B C=2"),
    ([". ./site.sh"], "A=1 PATH=/mod/bin:~", "", "A=2 B=2 C=2", "A=1 B C=2 PATH=/mod/bin:~"),
    (["set -eu", "export A='1'\"$(printf '\\nB=2')\""], "", "", "B=3", "B=3"),
    (["PATH=/gcc:$PATH:/end"], "PATH=/a:~", "", "PATH=/j:~:/k", "PATH=/gcc:/j:~:/k:/end"),
    (["PATH=/gcc:$PATH"], None, "PATH=/host:~", "PATH=/j:~", "PATH=/gcc:/j:~:/host"),
    (["PATH=$PATH:/usr/bin"], "", "", "PATH=/j:~", "PATH=/j:~"),
    ([GUARDED], "PATH=/a:/mod/bin:~", "", "PATH=/j:~", "PATH=/mod/bin:/j:~"),
    ([GUARDED], "PATH=/j:/mod/bin:~", "", "PATH=/j:/mod/bin:~", "PATH=/j:/mod/bin:~"),
    ([GUARDED], None, "PATH=/mod/bin:~", "PATH=/j:~", "PATH=/mod/bin:/j:~"),
    (["module load lab"], "LOADEDMODULES=lab/1 CC=cc9 PATH=/x/bin:~", "", "",
     "CC=cc9 PATH=/x/bin:~"),
    ([": activate lab"], "E=/envs/lab PATH=/envs/lab/bin:/a:~", "", "",
     "E=/envs/lab PATH=/envs/lab/bin:~"),
    (["PATH=${PATH#/old:}"], "PATH=/old:~", "", "PATH=/j:/old:~", "PATH=/j:~"),
    (["PATH=$(echo $PATH | sed 's|/old:||')"], None, "", "PATH=/old:/old2:~", "PATH=/old2:~"),
    (["export PYTHONPATH=/p"], "PYTHONPATH=/j", "", "PYTHONPATH=/j", "PYTHONPATH=/p:/j"),
    (["unset PYTHONPATH; export PYTHONPATH=/p"], "", "", "PYTHONPATH=/j", "PYTHONPATH=/p"),
    (["export PYTHONPATH="], None, "", "PYTHONPATH=/j", "PYTHONPATH="),
    (["export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/l"], None, "", "LD_LIBRARY_PATH=/j",
     "LD_LIBRARY_PATH=/j:/l"),
    (["export MANPATH=/m:$MANPATH"], "", "", "", "MANPATH=/m:"),
    (["export PLUGINS=/p:$PLUGINS CUDA_PATH=/c"], "", "", "PLUGINS=/j CUDA_PATH=/j",
     "PLUGINS=/p:/j CUDA_PATH=/c"),
    ([], "A=1 PATH=/a:~", "A=n B=n PATH=/n:/a:~", "A=2 PATH=/j:~", "A=n B=n PATH=/j:/n:~"),
    ([], None, "A=n B=n OMP_NUM_THREADS=64", "A=2", "A=2 B=n OMP_NUM_THREADS"),
    ([], "DISPLAY=:1 KRB5CCNAME=FILE:/no", "", "DISPLAY=:1 KRB5CCNAME=FILE:/no",
     "DISPLAY KRB5CCNAME"),
    ([], None, "", "KRB5CCNAME=FILE:/dev/null SSH_AUTH_SOCK=/s",
     "KRB5CCNAME=FILE:/dev/null SSH_AUTH_SOCK"),
    ([], None, "HOME=/h USER=h", "HOME=/j USER=j XDG_CACHE_HOME=/j/c",
     "HOME=/h USER=h XDG_CACHE_HOME"),
    ([], "HOME=/a", "", "HOME=/j JOB_ID=mine SLURM_JOB_ID=1", "HOME=/j JOB_ID=mine SLURM_JOB_ID"),
    ([], None, "", "JOB_ID=1 NSLOTS=4 SGE_TASK_ID=2 SGE_ROOT=/r",
     "JOB_ID NSLOTS SGE_TASK_ID SGE_ROOT=/r"),
    ([], "JOB_ID=1 NSLOTS=4", "TMPDIR=/n", "JOB_ID=9 TMPDIR=/j", "JOB_ID=1 NSLOTS=4 TMPDIR=/n"),
    ([], "ROCR_VISIBLE_DEVICES=0", "", "ROCR_VISIBLE_DEVICES=0", "ROCR_VISIBLE_DEVICES"),
    ([], "", "ROCR_VISIBLE_DEVICES=3", "ROCR_VISIBLE_DEVICES=0", "ROCR_VISIBLE_DEVICES=3"),
]  # fmt: skip


@pytest.mark.parametrize(("lines", "adder", "node", "submitter", "wanted"), CASES)
def test_a_job_gets(lines, adder, node, submitter, wanted, here, monkeypatch):
    site = f"export A=1\nunset B\noff() {{\n  unset C\n}}\n{GUARDED}\n"
    (here / "site.sh").write_text(site)
    env = on_node(lines, adder, node, monkeypatch).merge(parse(f"PATH=~ {submitter}"))
    unset = {word.encode(): None for word in wanted.split() if "=" not in word}
    assert {name: env.get(name) for name in parse(wanted)} == parse(wanted) | unset
    assert not [name for name in env if name.lower().startswith(b"sexton")]


def test_a_script_of_the_last_release_still_has_its_effect():
    own = parse("SEXTON_SET_UP=PATH PATH=/gcc:~ SECRET=1 SLURM_JOB_ID=7")
    env = NodeEnvironment(own).merge(parse("PATH=/j:~"))
    assert env == parse("PATH=/gcc:~:/j SLURM_JOB_ID=7")


def test_device_variables_that_name_the_same_gpus_follow_the_grant(monkeypatch):
    monkeypatch.setattr(environment, "_has_amd_gpus", lambda: False)
    for name, value in (("CUDA", "2,3"), ("ROCR", "2,3"), ("HIP", "5")):
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    wanted = parse("CUDA_VISIBLE_DEVICES=3 ROCR_VISIBLE_DEVICES=3")
    assert environment._device_variables(["3"]) == wanted
