"""An interpreter that runs a preamble in each of sexton's own processes, before their imports."""

import sys


def with_preamble(directory, source):
    """Returns its path, for `sys.executable`. sexton passes each process its script last."""
    preamble, wrapper = directory / "preamble.py", directory / "python"
    preamble.write_text(f"import sys\nsys.executable = {str(wrapper)!r}\n{source}")
    run = f"exec(compile(open('{preamble}').read(), 'preamble', 'exec'), dict()); "
    wrapper.write_text(
        "#!/bin/bash\n"
        'script="${@: -1}"\n'
        f'run="{run}"\n'
        f'exec {sys.executable} "${{@:1:$#-1}}" "${{script/import_main(/${{run}}import_main(}}"\n'
    )
    wrapper.chmod(0o755)
    return str(wrapper)
