"""Values stay values under real shells, whatever surrounds the placeholder."""

import os
import shutil
import subprocess

import pytest

from sexton.cli.inputs import InputError, plan

VALUES = [
    "plain",
    "",
    "$(touch x)",
    "`touch x`",
    "a[$(touch x)]",
    "'; touch x; '",
    '"; touch x; "',
    "  two  spaces ",
    "*",
    "line\nEOF\ntouch x",
    "back\\slash\\",
    "-n",
    "{} {#} $1 ${HOME}",
    os.fsdecode(b"caf\xe9\xff"),
]

# Each script should print the second text, with the value in place of every V.
SCRIPTS = [
    ("p {}", "<V>"),
    ("p", "<V>"),
    ("p one\n", "<one><V>"),
    ('p "{}"', "<V>"),
    ("p '{}'", "<V>"),
    ("p a{}b \"c {} d\" 'e {} f'", "<aVb><c V d><e V f>"),
    ("p \"it's {}\" 'say \"{}\"' \\'{}", "<it's V><say \"V\"><'V>"),
    ("p \"\\{}\" '\\{}' \\\\{} \\{}", "<\\V><\\V><\\V><{}>"),
    ("p \"$(p {} '{}' \"{}\")\" '{}'", "<<V><V><V>><V>"),
    ('p "$(p "$(p \'{}\')") {}"', "<<<V>> V>"),
    ('p "$( (p {}); p {} ) {}"', "<<V><V> V>"),
    ('v=`p {} \'{}\' "{}"`; p "$v"', "<<V><V><V>>"),
    ('p "`p {} \\"{}\\"`"', "<<V><V>>"),
    ('v=`w=\\`p \'{}\'\\`; p "\\$w" {}`; p "$v"', "<<<V>><V>>"),
    ("cat <<EOF\nit's {} \"{}\" $(p {}) `p {}`\nEOF\np '{}'", 'it\'s V "V" <V> <V>\n<V>'),
    ("cat <<-A; cat <<'B'\n\t[{}]\n\tA\nit's\nB\np {}", "[V]\nit's\n<V>"),
    ("cat <<EOF\n${none:-{}} \\{}\nEOF", "V \\V\n"),
    ("p \"$(cat <<EOF\n'{}'\nEOF\n)\" {}", "<'V'><V>"),
    ("# it's {}\np {} # isn't\np a#'{}' $#{}", "<V><a#V><0V>"),
    ("case {} in {}) p {};; *) p no;; esac", "<V>"),
    ("case other in {}) p no;; (*) p '{}';; esac", "<V>"),
    ("p \"$(case a in a) p '{}' {};; esac) '{}'\"", "<<V><V> 'V'>"),
    ("p \"$(p case {}) '{}'\"", "<<case><V> 'V'>"),
    ("f() { p {}; }; f other", "<V>"),
    ("set -- a b; shift; p {} $1", "<V><b>"),
    ('IFS=a; v={}; p "$v" {}', "<V><V>"),
    ("p ${none:-{}} \"${none:-{}}\" \"${none:-'{}'}\" ${none:-'{}'}", "<V><V><'V'><V>"),
    ('v={}.z; p "${v#{}}" "${v#\'{}\'}"', "<.z><.z>"),
    ("p $((1 << 2)) '{}'\np {}", "<4><V><V>"),
    ("p $(( $(p {} >/dev/null; echo 2) * (1 + 2) )) {}", "<6><V>"),
    ("echo a b | awk '{print $2}'; p ${#} {}", "b\n<0><V>"),
]


def items(*words):
    return list(plan(words, shell=True, table=None, span=None, file=None, null=False).items)


@pytest.fixture(params=["dash", "bash --posix"])
def run(request, tmp_path):
    shell = request.param.split()
    if not shutil.which(shell[0]):
        pytest.skip(f"{shell[0]} is not installed")
    (tmp_path / "bait").touch()  # for a glob to find

    def run(script, *sources):
        printed = []
        for item in items("p() { printf '<%s>' \"$@\"; };", script, *sources):
            done = subprocess.run(shell + item.argv[1:], cwd=tmp_path, capture_output=True)
            assert done.stderr == b""
            printed.append(os.fsdecode(done.stdout))
        assert os.listdir(tmp_path) == ["bait"]
        return printed

    return run


@pytest.mark.parametrize(("script", "expected"), SCRIPTS)
def test_a_value_arrives_whole(run, script, expected):
    assert run(script, ":::", *VALUES) == [expected.replace("V", value) for value in VALUES]


def test_several_values_are_split_only_as_a_whole_word(run):
    script = "p {} \"{}\" x{} {2}; case {} in 'a b c') p yes; esac"
    assert run(script, ":::", "a b", ":::", "c") == ["<a b><c><a b c><xa b c><c><yes>"]


def test_more_than_nine_values(run):
    lists = [word for letter in "abcdefghijk" for word in (":::", letter)]
    assert run("p '{}' {11}", *lists) == ["<a b c d e f g h i j k><k>"]


def test_arithmetic_reads_integers_as_decimal(run):
    assert run("p $((1-{})) {}", ":::", "010", "-3", "0") == ["<-9><010>", "<4><-3>", "<1><0>"]


@pytest.mark.parametrize(
    "script",
    ["echo $(({}))", 'echo "$((2 * ({})))"', "echo $((${n:-{}}))", "(({}))", "echo ${PWD:{}}"],
)
@pytest.mark.parametrize("value", ["a[$(touch x)]", "", "1.5", "1\n"])
def test_arithmetic_refuses_all_else(script, value):
    with pytest.raises(InputError, match="is not an integer"):
        plan([script, ":::", "1", value], shell=True, table=None, span=None, file=None, null=False)


@pytest.mark.parametrize("opening", ["'EOF'", '"EOF"', "\\EOF", "{}"])
def test_a_placeholder_that_cannot_expand_is_refused(opening):
    with pytest.raises(InputError, match="here-document"):
        items(f"cat <<{opening}\n{{}}\nEOF", ":::", "a")


@pytest.mark.parametrize("script", ["true;", "true |", "true # note", "A=1", "cat <<E\nE", "ls >"])
def test_values_are_appended_only_as_arguments(script):
    with pytest.raises(InputError, match=r"write \{\} where they belong"):
        items(script, ":::", "a")


def test_values_are_parameters_and_the_name_is_readable():
    (item,) = items("gzip", "<{}", ">{.}.gz", ":::", "notes.txt")
    assert item.argv[:2] == ["/bin/sh", "-c"]
    assert "notes" not in item.argv[2]
    assert item.argv[3:] == ["sh", "notes.txt", "notes"]
    assert item.name == "gzip <notes.txt >notes.gz"


def test_a_script_without_values_is_unchanged():
    script = "find . -exec ls \\{} + # {}"
    (item,) = items(script)
    assert item[:4] == (1, ["/bin/sh", "-c", script, "sh"], script, script)
