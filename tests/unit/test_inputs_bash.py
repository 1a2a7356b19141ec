"""Bash's syntax is told from /bin/sh's. The real shells show which scripts differ."""

import os
import subprocess

import pytest

import sexton
from sexton.cli.inputs import InputError, plan

SH_IS_BASH = subprocess.check_output(["/bin/sh", "-c", "echo $BASH_VERSION"]).strip()
pytestmark = pytest.mark.skipif(bool(SH_IS_BASH), reason="/bin/sh is bash")

OF_BASH = [
    "echo a &>/dev/null; wait",
    "echo a &>>/dev/null; wait",
    "echo a >& /dev/null",
    "if [[ a = a ]]; then echo yes; fi",
    "cat <(echo a)",
    "echo {a,b}",
    'echo "x"{,.bak}',
    "for i in {1..3}; do echo $i; done",
    "source /dev/null && echo a",
    'x=(a b); echo "${x[1]}"',
    "x=a; x+=b; echo $x",
    "echo $'a'",
    "echo ${#RANDOM} | tr 1-9 x; echo $RANDOM | grep -c .",
    "echo $((RANDOM + RANDOM + RANDOM > 0))",
    'echo "$UID"',
    "echo -e a",
    "A=1 echo -ne a",
    "[ a == a ] && echo yes",
    "echo a |& cat",
    "cat <<< a",
    "x=abc; echo ${x/b/c}",
    'x=abc; echo "${x:1}"',
    "x=abc; echo ${x^^}",
    "x=1; ((x > 0)) && echo yes",
    "x=1; echo $((++x))",
    "echo $((2 ** 3))",
    "echo $[1 + 2]",
    "echo a >f; echo $(<f)",
    "printf '\\x41'",
    "printf '%q' a",
    "set -euo pipefail; echo a",
    "function f { echo a; }; f",
    "let x=1; echo $x",
    "echo `echo -e a`",
    'echo "$(echo {a,b})"',
    "cat <<E\n$UID\nE",
    "case a in a) echo -e a;; esac",
]
OF_BOTH = [
    "echo a b | awk '{print $1,$2}'",
    "echo '{a,b}' \"{1..3}\" \\{a,b} {a} '&>' \"<(a) [[ \\$RANDOM\" '$RANDOM'",
    "echo a # &> [[ source",
    "cat <<'E'\n$RANDOM {a,b}\nsource x\nE",
    "cat <<E\necho -e {a,b} <<< $'a'\nE",
    "echo source let -e == [[",
    "true & >f; wait; echo a >&2 2>&1",
    "case let in source|let) echo a;; time) ;; esac",
    "source() { echo a; }; source x",
    "SECONDS=0; UID_=1; echo $UID_ ${HOSTTYPE_:-a}; : ${RANDOM:-1} $SECONDS",
    'x=a.b; echo ${x%.*} ${x#*.} ${x:-c} ${#x} $((1 + (2 - -1))) "a$" "$\'"',
    "( (echo a); echo b ); ((echo c); echo d)",
    "{ echo a,b; }; echo -n a; [ a = a ]",
    '[ -n "$BASH_VERSION" ] && shopt -s extglob; echo a',
    "printf '%s %%q\\n' '\\x41'",
    "bash -c 'echo {a,b}; [[ a ]]'",
]


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UID", raising=False)


def items(*words, **flags):
    defaults = {"shell": True, "table": None, "span": None, "file": None, "null": False}
    return list(plan(words, **defaults | flags).items)


def result(argv):
    done = subprocess.run(argv, capture_output=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize("script", OF_BASH)
def test_what_sh_would_get_wrong_is_refused_and_runs_with_bash(script):
    expected = result(["bash", "-c", script])
    assert result(["/bin/sh", "-c", script]) != expected
    with pytest.raises(InputError, match=r"is bash's.* use --bash"):
        items(script)
    (item,) = items(script, bash=True)
    assert result(item.argv) == expected


@pytest.mark.parametrize("script", OF_BOTH)
def test_what_both_shells_read_alike_passes_in_silence(script, capfd):
    (item,) = items(script)
    assert item.argv == ["/bin/sh", "-c", script, "sh"]
    assert result(item.argv) == result(["bash", "-c", script])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("grep -E a{1,3} f", {}),
        ("echo {a:1,b:2}", {}),
        ("source ./f || . ./f", {}),
        (". ./f; echo $UID", {}),
        ("echo a &>f", {"elsewhere": True}),
    ],
)
def test_what_may_be_right_under_sh_runs_with_a_warning(script, flags, capfd):
    assert items(script, **flags)[0].argv[2] == script
    assert "use --bash" in capfd.readouterr().err


def test_a_variable_that_is_given_is_not_bashs():
    assert items("echo $UID", env={"UID": "5"})


def test_a_file_is_refused_by_its_line_before_any_job(tmp_path):
    (tmp_path / "f").write_text("echo a\n\necho {a,b}\n")
    with pytest.raises(InputError, match="'f', line 3: brace expansion"):
        plan([], shell=False, table=None, span=None, file="f", null=False)
    assert [result(item.argv)[1] for item in items(file="f", bash=True)] == [b"a\n", b"a b\n"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cat <(printf %s {}) &>/dev/stdout", "V"),
        ("printf %s &>/dev/stdout", "V"),
        ("cat <<< {}", "V\n"),
        ("[[ $(printf %s {} | wc -c) -gt 0 ]] && printf %s a[{}]=1", "a[V]=1"),
        ('a[1]={}; let "n = `printf %s {} | wc -l`"; printf %s "${a[1]}"', "V"),
        ("printf %s {}{,.bak}", "VV.bak"),
        ('x=({} b); [[ {} == "$x" ]] && printf %s "${x[0]}"', "V"),
    ],
)
def test_a_value_stays_text_under_bash(script, expected):
    values = ["a  b", "$(touch x)", "{a,b}", "*"]
    found = [result(item.argv)[1].decode() for item in items(script, ":::", *values, bash=True)]
    assert found == [expected.replace("V", value) for value in values]
    assert os.listdir() == []


@pytest.mark.parametrize(
    "script",
    [
        "[[ {} -eq 8 ]]", '[[ a && 7 -lt "{}" ]]', "let x={}+1", "let 'x = {} + 1'",
        "[[ '{}' -eq 8 ]]", "n=1; [[ $n+{} -eq 9 ]]", "a[{}]=1", "a=(b [1 + {}]=1)",
    ],
)  # fmt: skip
def test_what_bash_evaluates_must_be_an_integer(script):
    assert result(items(script, ":::", "08", bash=True)[0].argv)[0] == 0
    with pytest.raises(InputError, match="not an integer"):
        items(script, ":::", "a[$(touch x)]", bash=True)


def test_text_for_a_pool_warns_at_the_callers_line():
    with pytest.warns(RuntimeWarning, match="echo -e is bash's, but the prolog"):
        pool = sexton.Pool(1, prolog="echo -e a")
    with pool, pytest.warns(RuntimeWarning, match="brace expansion") as caught:
        assert pool.command("echo {a,b}").result(30).stdout == b"{a,b}\n"
    assert caught[0].filename == __file__
