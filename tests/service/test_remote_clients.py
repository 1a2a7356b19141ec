"""Clients on other machines, which have no route but one wire, and see none of its processes."""

import json
import os
import socket
import subprocess
from pathlib import Path

from support import cli, procs
from support.machines import Machine
from support.networks import HUB, needs_root, network  # noqa: F401
from support.remote_agents import kill

pytestmark = needs_root


def up(network, flags=f"--listen {HUB}:7170"):  # noqa: F811
    """With a node of its own. Returns the controller's pid."""
    argv = [*network.hub.prefix, *cli.words(f"up -j3 --name here --json {flags}")]
    return json.loads(subprocess.check_output(argv, stdin=subprocess.DEVNULL))["controller"]["pid"]


def peak_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def test_a_program_on_a_laptop_can_do_what_a_local_one_can(network, service):  # noqa: F811
    controller = up(network)
    before = peak_bytes(controller)
    laptop = Machine(network, "laptop", shares=False)
    laptop.path("units.py").write_text("def double(x):\n    return 2 * x\n")
    laptop.path("later.py").write_text("VALUE = 'imported late'\n")
    laptop.path("in.txt").write_text("sent")
    printed = laptop.run("""
        import os, resource, subprocess, sys, time, zlib
        import units

        TABLE = os.urandom(300_000)

        def where():
            import later
            print("x" * 100_000)
            return os.uname().nodename, later.VALUE, zlib.crc32(TABLE)

        def shout():
            with open("out.txt", "w") as out:
                out.write(open("in.txt").read().upper())

        def children():
            return sum(sexton.current_pool().map(units.double, range(4)))

        def pieces():
            yield from (b"a" * 3_000_000, b"b")

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

        class Counter:
            def add(self, data):
                self.total = getattr(self, "total", 0) + len(data)
                return self.total

        with sexton.connect() as pool:
            host, late, crc = pool.submit(where).result()
            assert (host != "laptop", late, crc) == (True, "imported late", zlib.crc32(TABLE))
            assert list(pool.map(units.double, range(300))) == list(range(0, 600, 2))
            assert pool.submit(children).result() == 12

            before = peak()
            huge = pool.submit(bytes, 150 << 20)
            assert pool.submit(len, huge).result() == 150 << 20
            with open("zeros", "wb") as file:
                file.truncate(150 << 20)
            pool.options(files="zeros", fetch="back").command("mv zeros back").result()
            assert os.path.getsize("back") == 150 << 20
            assert peak() - before < 50 << 20

            for size in (100_000, 3_000_001):
                data = os.urandom(size)
                assert pool.submit(units.double, bytearray(data)).result() == data * 2
                assert pool.command("cat", input=data).result().stdout == data
            shared = pool.share(data)
            assert pool.submit(len, shared).result() == len(data)
            with pool.actor(Counter) as counter:
                assert [counter.add(data).result() for _ in "ab"] == [len(data), 2 * len(data)]
            assert list(map(len, pool.stream(pieces))) == [3_000_000, 1]
            pool.options(files="in.txt", fetch="out.txt").submit(shout).result()
            assert open("out.txt").read() == "SENT"

            os.mkdir("taken")
            error = pool.options(fetch="taken").command("touch taken").exception()
            assert "cannot put what it fetched" in str(error), error

            subprocess.run([sys.executable, "-m", "sexton", "forget", "--all"], capture_output=True)
            assert pool.submit(len, shared).result() == len(data)
            unread = pool.submit(units.double, data)
        assert unread.result() == data * 2
        assert sexton.connect().job(unread.id).result() == data * 2
        sexton.connect().options(name="last").submit(len, data)
    """)
    assert printed == "x" * 100_000 + "\n"
    assert service.json("wait --all")[-1]["name"] == "last"
    assert peak_bytes(controller) - before < 50 << 20
    assert not laptop.home.exists()
    for directory in (service.state / "incoming", service.state / "fetched"):
        assert list(directory.iterdir()) == []
    assert list(laptop.path(os.environ["TMPDIR"]).iterdir()) == []


def test_the_command_line_on_a_laptop(network, service):  # noqa: F811
    controller = up(network)
    laptop = Machine(network, "laptop", shares=False)
    names = [f"{n}.in" for n in range(8)]
    for name in names:
        laptop.path(name).write_text(name)
    files = "--group g --send {} --fetch {.}.out"
    laptop.ok(f"submit {files} -- cp {{}} {{.}}.out ::: {' '.join(names)}")
    service.ok("wait --all")
    kill(controller)  # what was fetched is kept
    up(network, "")
    next((service.state / "fetched").glob("8-*.fetched")).unlink()
    done = laptop.sexton("wait --group g")
    assert (done.returncode, "job 8: cannot put what it fetched" in done.stderr) == (1, True)
    assert [laptop.path(f"{n}.out").read_text() for n in range(7)] == names[:7]
    laptop.path("0.out").write_text("edited")
    laptop.ok("wait 1")
    assert laptop.path("0.out").read_text() == "edited"

    assert laptop.sexton("submit --wait -- cat data").returncode == 1
    laptop.path("data").write_text("d" * 500_000)
    assert laptop.ok("retry --failed --send data") == "10\n"
    assert laptop.ok("logs -f 10") == "d" * 500_000
    assert len(laptop.ok("list --group g --csv").splitlines()) == 9
    assert f"{HUB}:7170" in laptop.ok("top")
    laptop.ok("report report.html")
    assert "cat data" in laptop.path("report.html").read_text()
    assert "takes no settings" in laptop.refusal("up -j1")

    laptop.ok("pilot add local --cpus 1")  # with the service's interpreter
    procs.until(lambda: service.json("pilot list")[0]["state"] != "pending")
    assert json.loads(laptop.ok("pilot list --json"))[0]["state"] == "running"
    service.until(service.submit("trap '' TERM; sleep 600", "--grace 0.5 --node here"), "running")
    laptop.ok("down")
    assert procs.running("sleep 600") == []
    assert "cannot reach the service at" in laptop.refusal("status")


def test_another_login_node_finds_the_service_by_its_directory(network, service):  # noqa: F811
    controller = up(network, "")
    login = Machine(network, "login2", shares=True)
    for line in ("status", "list", "up", "down"):
        assert "up --listen" in login.refusal(line)
    assert procs.alive(controller)
    service.ok("down")

    controller = up(network)
    assert json.loads(login.ok("up --json"))["controller"]["pid"] == controller
    assert "in use" in login.refusal("up --foreground")
    assert f"pid {controller} on {socket.gethostname()}" in login.ok("status")
    shared = int(login.ok("submit --fetch a -- touch a"))
    own = int(login.ok("submit --fetch b -- touch b", cwd=login.home))
    service.ok(f"wait {shared} {own}")
    assert (login.path("a").exists(), login.home.exists()) == (True, False)
    login.ok("wait --all")
    assert login.path(login.home / "b").exists()
    source = "print(len(sexton.connect().submit(bytes, b'x' * 2_000_000).result()))"
    assert login.run(source) == "2000000\n"
    login.ok("audit")

    kill(controller)
    assert "has died on" in login.refusal("status")
    assert len(json.loads(login.ok("list --json"))) == 3
    controller = up(network, "")
    service.until(service.submit("trap '' TERM; sleep 600", "--grace 0.5"), "running")
    login.ok("down")
    assert (procs.running("sleep 600"), procs.alive(controller)) == ([], False)


def test_a_client_outlasts_a_kill_and_a_cut_and_says_that_it_waits(network, service):  # noqa: F811
    controller = up(network)
    laptop = Machine(network, "laptop", shares=False)
    source = """
        import os, sys, time, zlib
        from sexton.client import connection
        from sexton.client.transports import tls
        from sexton.wire import tls_socket

        data, pool = os.urandom(6_000_000), sexton.connect()
        sleeper = pool.command("sleep 600")
        sleeper.id
        job = pool.submit(bytes, data)
        input()
        sleeper.kill()
        print(sleeper.wait(), flush=True)
        job.wait()
        tls_socket.SILENCE_S, tls_socket.CONNECT_TIMEOUT_S = 2.5, 1
        pool.command("true").wait()  # the next wait for the controller has those limits
        connection.ABSENT_S = tls._WARN_AFTER_S = 0.5
        print("ended", flush=True)
        input()
        try:
            pool.jobs()
        except ConnectionError as error:
            print(error, flush=True)
        print(job.result() == data, pool.submit(zlib.crc32, data).result() == zlib.crc32(data))
    """
    network.throttle("laptop", "1mbit")
    with laptop.script(source) as client:
        incoming = service.state / "incoming"
        procs.until(lambda: any(p.stat().st_size > 100_000 for p in incoming.glob("*.part")))
        client.stdin.write(b"\n")
        assert cli.read_line(client.stdout) == b"cancelled\n"
        assert list(incoming.glob("*.part")), "the kill waited for the upload"
        kill(controller)
        network.throttle("laptop", "10gbit")
        up(network, "")
        assert cli.read_line(client.stdout) == b"ended\n"
        network.cut("laptop")
        client.stdin.write(b"\n")
        assert HUB.encode() in cli.read_line(client.stdout)
        assert b"waiting for the service" in cli.read_line(client.stderr)
        network.mend("laptop")
        assert client.communicate(timeout=60)[0] == b"True True\n"
    assert [job["state"] for job in service.json("list")] == ["cancelled", *["done"] * 3]
