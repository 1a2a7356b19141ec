"""Which failures the page takes for the same."""

import pytest

from sexton.web.causes import cause_of


def cause(tail, **params):
    job = {"state": "failed", "reason": "exit", "exit_code": 1, "tail": tail, "params": params}
    return cause_of(job)


@pytest.mark.parametrize(
    ("tail", "words"),
    [
        ("", "exit 1"),
        ("step 1\rstep 20\n\n----\n", "exit 1: step …"),
        ("Traceback:\nKeyError: 'lr'\n", "exit 1: KeyError: …"),
        ("cat: data/run-7.csv: No such file\ncleaning up", "exit 1: cat: …: No such file"),
        ("Error: bad mesh -5\nAbort(4) on node 1\nwith errorcode 4.", "exit 1: Error: bad mesh …"),
        ("\x1b[31mcan't take 1.5e-3, it's too low\x1b[0m", "exit 1: can't take …, it's too low"),
    ],
)
def test_the_telling_line_of_stderr_without_what_differs_between_inputs(tail, words):
    assert cause(tail) == words


def test_a_param_in_the_message_does_not_set_a_job_apart():
    assert cause("no model resnet50", net="resnet50") == cause("no model vit", net="vit")
    assert cause("no model vit", net="vit") != cause("no data for vit", net="vit")
