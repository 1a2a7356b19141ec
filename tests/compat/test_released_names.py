"""Every name, parameter, flag and field of a release stays. More may be added."""

import surface


def lost(name, facts):
    return sorted(surface.released(name) - set(facts))


def test_python_names_signatures_and_pinned_paths():
    assert lost("python", surface.python()) == []


def test_commands_and_flags():
    assert lost("commands", surface.commands()) == []


def test_json_fields_variables_and_metrics(service):
    assert lost("output", surface.output(service.state)) == []
