"""Short ways to ask a sandbox something that must succeed, or must fail."""


def value_of(box, code, language="python", **options):
    cell = box.run_code(code, language, **options)
    assert cell.error is None, cell
    return cell.value


def error_of(box, code, language="python", **options):
    cell = box.run_code(code, language, **options)
    assert cell.error is not None, cell
    return cell.error


def output_of(box, command, **options):
    done = box.run_command(command, **options)
    assert done.exit_code == 0, done
    return done.stdout


def running(box, program):
    """How many processes have this name, not counting those that have exited."""
    return int(box.run_command(f"pgrep --count --exact --runstates D,R,S,T {program}").stdout)
