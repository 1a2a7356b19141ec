"""What jobs on a pilot get of their submitter, of the node and of the set-up lines."""

import os
import re
import sys

from support import cli, scripts


def test_the_environment_is_merged(engine, service, tmp_path):
    (prolog := tmp_path / "prolog").write_text("#!/bin/sh\necho export KRB5CCNAME=node\n")
    prolog.chmod(0o755)
    (tmp_path / "random.py").write_text("raise ImportError('not the standard one')")
    setup = [
        "case :$PATH: in *:/module:*) ;; *) export PATH=/module:$PATH;; esac",
        "export SAME=set-up; unset GONE",
        "export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/last",
        f"export SLURM_TASK_PROLOG={prolog} PYTHONPATH={os.environ.get('PYTHONPATH', '')}",
    ]
    path = os.environ["PATH"]
    service.up("-j0")
    adder = {"PATH": f"/module:/adder:{path}", "SAME": "set-up", "ADDER": "1", "KRB5CCNAME": "a"}
    flags = engine.flags(setup=setup, python=sys.executable)
    service.ok(f"pilot add {flags}", env=os.environ | adder)
    submitter = {
        "PATH": f"/venv:{path}", "SAME": "job", "GONE": "1", "OWN": "1", "KRB5CCNAME": "login",
        "LD_LIBRARY_PATH": "/first",
    }  # fmt: skip
    job = service.ok("submit -- env -0", env=os.environ | submitter).strip()
    env = dict(each.split("=", 1) for each in service.ok(f"logs -f {job}").split("\0")[:-1])
    # Grid Engine adds its job's temporary directory, and on Slurm sexton adds its `srun`.
    env["PATH"] = re.sub(r"/tmp/\d+\.1\.main:|^[^:]*/mpi/scripts/path:", "", env["PATH"], count=1)
    assert env["PATH"].startswith(f"/module:/venv:{path}")
    assert "/adder" not in env["PATH"]
    assert env["LD_LIBRARY_PATH"].startswith("/first:") and env["LD_LIBRARY_PATH"].endswith("/last")
    assert [env.get(name) for name in ("SAME", "GONE", "OWN", "ADDER", "OMP_NUM_THREADS")] == [
        "set-up", None, "1", None, "1",
    ]  # fmt: skip
    assert env.get("KRB5CCNAME") == {"slurm": "node", "local": "login"}.get(engine.name)
    assert cli.sexton("pilot cancel 1").returncode == 0


def test_calls_from_before_the_pilot_get_the_clients_modules(ssh, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/late.py").write_text("ANSWER = 42\n")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitewide.py").write_text("ANSWER = 1\n")
    source = f"""
        import os, shutil, sys, sexton
        sys.path.insert(0, "own")

        def work():
            import late, sitewide
            return late.ANSWER + sitewide.ANSWER

        with sexton.Pool(1, state="state") as pool:
            blocker = pool.command("sleep 600")
            job = pool.submit(work)
            wait = "until [ ! -d {tmp_path}/own ]; do sleep 0.02; done"
            setup = [*{ssh.options()["setup"]}, wait, "export PYTHONPATH={tmp_path}/site"]
            pool.add_pilot("ssh", host="node1", setup=setup)
            shutil.rmtree("own")
            try:
                print(job.result(30))
            finally:
                blocker.kill()
    """
    assert scripts.run(source)[0] == "43\n"
