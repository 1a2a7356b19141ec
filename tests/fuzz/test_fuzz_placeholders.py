"""Values stay text, in any command and under real shells."""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile

from hypothesis import given
from hypothesis import strategies as st
from support.fuzzing import examples

from sexton.cli.inputs import InputError
from sexton.cli.inputs.template import Template
from sexton.client import shell

PRINT = "p() { printf '<%s>' \"$@\"; }; "
VALUE = "\0"  # stands for the value in what a script should print
SYNTAX = [
    "{}", "{}", "{}", "{.}", "{#}", "{1}", "{2/}", "{", "}", " ", " ", "\n", ";", ";;", "&", "|",
    "(", ")", "((", "))", "'", '"', "`", "\\", "$", "$(", "$((", "${v", "$[", "$'", "[", "]", "#",
    ":-", ":", "<", ">", "<<", "<<-", "<<<", "EOF", "case ", " in ", "esac", "[[ ", " ]]", " -eq ",
    "let ", "v=", "a", "1", "..", "@", "é", "\udcff",
]  # fmt: skip
HOSTILE = [
    "$(touch x)", "`touch x`", "a[$(touch x)]", "; touch x; ", "'", '"', "\\", " ", "\n", "\nEOF\n",
    "*", "{}", "{a,b}", "$1", "~", "#", "=", "!", "-n", "a", "1", "é", "\udcff",
]  # fmt: skip
soups = st.lists(st.sampled_from(SYNTAX), min_size=1, max_size=14).map("".join)
values = st.lists(st.sampled_from(HOSTILE), max_size=4).map("".join)


def run(argv):
    """What it prints. It must make no file."""
    with tempfile.TemporaryDirectory() as directory:
        open(f"{directory}/bait", "w").close()  # for a glob to find
        done = subprocess.run(argv, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True)
        assert os.listdir(directory) == ["bait"]
    return os.fsdecode(done.stdout)


@examples(60)
@given(st.lists(st.lists(st.sampled_from(["{}", "{#}", "a", " ", "'", "$x", "\\"]))), values)
def test_without_a_shell_each_word_stays_one_argument(words, value):
    item = Template(["echo", *map("".join, words)], None, append=False).fill(7, [value])
    filled = {"{}": value, "{#}": "7"}
    assert item.argv == ["echo", *("".join(filled.get(p, p) for p in word) for word in words)]
    assert shlex.split(item.quoted()) == item.argv


@examples(250)
@given(soups, st.sampled_from(["/bin/sh", "bash"]), values)
def test_no_value_enters_the_text_of_any_script(script, name, value):
    assert shell.rewrite([script], bash=name == "bash").text == script
    try:
        template = Template([script], name, width=2, numbered=True)
        plain = template.fill(1, ["1", "2"])
        assert template.fill(1, [value, value]).argv[:4] == plain.argv[:4]
    except InputError as error:
        assert str(error).isprintable() and "; " in str(error)
    else:
        assert "\0" not in plain.argv[2]
        read = set(re.findall(r"\{(_sexton_\d+)\}", plain.argv[2]))
        assert read == {f"_sexton_{n + 1}" for n in range(len(plain.argv) - 4)}


# A grammar of scripts. Each part is a pair: its text, and what it should come to.


def same(*texts):
    return st.sampled_from([(text, text) for text in texts])


def several(parts, between=""):
    def join(pairs):
        return between.join(text for text, _ in pairs), "".join(result for _, result in pairs)

    return st.lists(parts, min_size=1, max_size=3).map(join)


def within(parts, text, result="@"):
    return parts.map(lambda pair: (text.replace("@", pair[0]), result.replace("@", pair[1])))


def in_backticks(pair):
    return "`" + re.sub(r'[\\`"$]', r"\\\g<0>", pair[0]) + "`", pair[1]


def commands(depth):
    value = st.just(("{}", VALUE))
    inner = commands(depth - 1) if depth else st.nothing()
    expanded = value | within(inner, "$( @ )") | within(value, "${none:-@}")
    escaped = st.sampled_from(
        [("\\$.", "$."), ("\\\\", "\\"), ("\\`", "`"), ("\\{}", "\\" + VALUE)]
    )
    quoted = expanded | escaped | same("a", " ", "'", "#", ")", "(", "<<", ";")
    single = within(several(value | same("a", " ", '"', "\\", "`", "#", ")", "$ ")), "'@'")
    double = within(several(quoted | inner.map(in_backticks) | st.just(('\\"', '"'))), '"@"')
    bare = value | same("a", "a#", "=") | st.sampled_from([("\\'", "'"), ("\\{}", "{}")])
    word = several(bare | single | double | within(single | double, "${none:-@}"))
    simple = within(several(within(word, "@", "<@>"), " "), "p @")
    end = f"END{depth}"
    return several(
        simple
        | within(simple, "( @ )")
        | within(simple, "{ @; }")
        | within(simple, "case a in b) ;; a) @;; esac")
        | within(simple, "if :; then # it's {}\n@; fi")
        | within(word, 'v=@ && p "$v"', "<@>")
        | within(several(quoted | same('"')), f"cat <<{end}\n@\n{end}\np", "@\n<>"),
        " && ",  # within $(...), bash 5.2 loses the first semicolon after a here-document
    )


@examples(60)
@given(commands(1), st.sampled_from(["/bin/sh", "bash"]), values)
def test_a_value_arrives_whole_in_a_script_and_in_its_printed_form(command, name, value):
    script, printed = command
    item = Template([PRINT + script], name, append=False).fill(1, [value])
    assert run(item.argv) == printed.replace(VALUE, value)
    assert run(["/bin/sh", "-c", item.quoted()]) == printed.replace(VALUE, value)


EVALUATED = [
    ": $((@))", ": $[@]", "((@))", "let @", "let v=@", "let 1 @", "[[ @ -eq 1 ]]", "[[ 1 -lt @ ]]",
    "[[ ! ( a && @ -ge 1 ) ]]", "v=abc; : ${v:@}", "v=abc; : ${v:0:@}", "a=(1); : ${a[@]}",
    "a=(1); : ${#a[@]}", "a[@]=1", "a[@]+=1", "a=([@]=1)", "for ((v=@; 0;)); do :; done",
]  # fmt: skip


@examples(60)
@given(
    st.sampled_from(EVALUATED),
    st.sampled_from(["{}", '"{}"', "'{}'", "1+{}", '"1 + {}"', "$n+{}", "${none:-{}}", "{}+{}"]),
    st.sampled_from(["@", ': "$( @ )"', "if @; then :; fi", ": && @", "n=1; @"]),
)
def test_bash_evaluates_no_value(place, operand, around):
    script = around.replace("@", place.replace("@", operand)) + "; echo over"
    template = Template([script], "bash")
    assert "1" in template.fill(1, ["1"]).argv[4:]
    with contextlib.suppress(InputError):
        run(template.fill(1, ["a[$(touch x)]"]).argv)
