"""What a Containerfile means, with no image and no sandbox."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmpool import BadRequest
from vmpool.building import containerfile, registries, words
from vmpool.building.stages import Interpreter
from vmpool.building.steps import Copy, MakeDirectory, Mount, Run, Unmount
from vmpool.images.templates import Template


def last_stage(text, **given):
    def fetch(name):
        return Template(name, user="root", workdir="/", env={"FROM_IMAGE": "1"})

    return Interpreter(given, fetch, lambda stage: stage.base).last_stage(containerfile.parse(text, "File"))


def steps(text, **given):
    return [step for _, step in last_stage(f"FROM base\n{text}", **given).steps]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("""a "b c" 'd $A' e\\ f""", ["a", "b c", "d $A", "e f"]),
        ('$A ${A}s "$NONE" \\$A 5$', ["x y", "x ys", "", "$A", "5$"]),
        ("${NONE:-$A} ${EMPTY:-d} ${EMPTY-d}. ${A:+set} ${NONE:+set}.", ["x y", "d", ".", "set", "."]),
        ('"a\\b\\"c"', ['a\\b"c']),
    ],
)
def test_words_are_read_as_docker_reads_them(text, expected):
    assert words.split(text, {"A": "x y", "EMPTY": ""}) == expected


@pytest.mark.parametrize(
    "text",
    [
        "${V#v} ${V#*.} ${V##*.} ${V%.*} ${V%%.*} ${V#x} ${V%?} ${NONE#v}. ${V#$P}",
        r"${V/./_} ${V//./} ${V/.*/x} ${V//*/x} ${V/1} ${S//\//-} ${S#*\*} ${S%[a]}",
    ],
)
def test_patterns_in_variables_work_as_in_a_shell(text):
    variables = {"V": "v1.22.3", "P": "v1", "S": "a/b*/c"}
    shell = subprocess.run(
        ["/bin/bash", "-c", f'echo "{text}"'], env=variables, capture_output=True, text=True
    )
    assert words.expand(text, variables) + "\n" == shell.stdout


def test_a_stage_inherits_the_arguments_and_the_shell_of_its_parent():
    text = 'FROM base AS parent\nARG A=1\nSHELL ["bash", "-c"]\nFROM parent AS sibling\nARG A=2\n'
    (run,) = steps(text + "FROM PARENT\nRUN x")
    assert (run.argv, run.env["A"]) == (["bash", "-c", "x"], "1")
    (run,) = steps(text + "FROM base\nRUN x")
    assert (run.argv[0], "A" in run.env) == ("/bin/sh", False)


def test_the_later_of_an_arg_and_an_env_holds_and_only_the_env_stays():
    stage = last_stage("FROM base\nARG FROM_IMAGE=arg A=arg\nENV A=env\nRUN x")
    assert stage.steps[0][1].env == {"FROM_IMAGE": "arg", "A": "env"}
    assert stage.base.env == {"FROM_IMAGE": "1", "A": "env"}


def test_a_flag_takes_the_stages_variable():
    text = "ARG U=global\nARG IMAGE=other\nFROM base\nARG U=own M=+x\n"
    ((_, copy),) = last_stage(text + "COPY --from=$IMAGE --chown=$U --chmod=$M a b").steps
    assert (copy.source.image, copy.owner, copy.mode) == ("other", "own", "+x")


def test_every_mount_of_a_command_applies():
    mounts = '--mount=src=a*,dst=/m/in --mount=type=cache,target=/c --mount="type=tmpfs,target=/m"'
    found = steps(f"RUN {mounts} --network=none x")
    assert found[:3] == [Mount("/m", True), Mount("/m/in", False), Copy(["a[*]"], "/m/in", None)]
    assert [type(step) for step in found[3:]] == [Run, Unmount, Unmount]
    assert not found[3].has_network


def test_a_here_document_may_have_a_space_before_its_name():
    run, shift, copy = steps("RUN << END\nx\nEND\nRUN echo $(( 1 << n ))\nCOPY <<- 'A' b /d/\n\t$x\nA")
    assert (run.argv[2], shift.argv[2]) == ("x\n", "echo $(( 1 << n ))")
    assert (copy.documents, copy.patterns) == ({"A": "$x\n"}, ["b"])


def test_a_volume_is_a_directory():
    assert steps('VOLUME /a b\nVOLUME ["/c d"]') == [
        MakeDirectory(path, "0:0") for path in ("/a", "/b", "/c d")
    ]


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("a:1@sha256:0", "a@sha256:0"),
        ("docker://host:5000/a:1@sha256:0", "host:5000/a@sha256:0"),
        ("host:5000/a@sha256:0", "host:5000/a@sha256:0"),
        ("host:5000/a:1", "host:5000/a:1"),
    ],
)
def test_a_digest_overrides_a_tag(reference, expected):
    assert registries.location(reference) == f"docker://{expected}"


def test_variables_have_their_scopes():
    text = "ARG TAG=1\nARG HIDDEN=h\nFROM base:$TAG\nARG TAG\nARG OWN=o\n"
    text += "ENV A=$TAG$HIDDEN B=$A\nENV C some words\nRUN x"
    stage = last_stage(text, TAG="2", UNDECLARED="u")
    assert (stage.base.image, stage.base.env) == (
        "base:2",
        {"FROM_IMAGE": "1", "A": "2", "B": "", "C": "some words"},
    )
    assert stage.steps[0][1].env == {"TAG": "2", "OWN": "o", **stage.base.env}


def test_commands_come_in_every_form():
    text = """\
run a \\  
  # a comment

  b
RUN --mount=type=cache,target=/c ["x", "$y"]
SHELL ["/bin/bash", "-ec"]
RUN echo "<<NOT" $((1<<2))
RUN cat <<-'END' >file
\t# kept

\tEND
RUN <<END
#!/usr/bin/env python3
print(1)
END
"""  # noqa: W291
    assert [step.argv for step in steps(text)] == [
        ["/bin/sh", "-c", "a   b"],
        ["x", "$y"],
        ["/bin/bash", "-ec", 'echo "<<NOT" $((1<<2))'],
        ["/bin/bash", "-ec", "cat <<-'END' >file\n# kept\n\nEND"],
        [
            "/bin/bash",
            "-ec",
            "/usr/bin/env python3 /dev/fd/3 3<<'END'\n#!/usr/bin/env python3\nprint(1)\nEND\n",
        ],
    ]
    assert last_stage("# escape=`\nFROM base\nRUN a `\n b\\").steps[0][1].argv[2] == "a  b\\"


def test_a_destination_is_relative_to_the_directory_and_keeps_its_slash():
    found = steps('WORKDIR /a\nWORKDIR b\nCOPY x .\nCOPY x ../c\nCOPY ["x y", "/d/"]\nCOPY --from=other x /')[
        2:
    ]
    assert [step.destination for step in found] == ["/a/b/", "/a/c", "/d/", "/"]
    assert (found[2].patterns, found[3].source.image) == (["x y"], "other")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("RUNN x", "does not know this instruction"),
        ("RUN --mount=type=secret,id=a x", "a --mount of type secret"),
        ("RUN --mount=type=ssh --mount=type=cache,target=/c x", "a --mount of type ssh"),
        ("RUN --mount=type=secret,id=type=cache x", "a --mount of type secret"),
        ("RUN --mount=target=. x", "other than /"),
        ("RUN --network=host x", "default or none"),
        ("RUN --security=insecure x", "does not support --security"),
        ("ADD https://example.com/a /", "the host downloads nothing"),
        ("COPY a", "where to"),
        ("COPY --chmod=u+q a b", "octal"),
        ("COPY --chmod=17777 a b", "octal"),
        ('ENV A="b', "is not closed"),
        ("ENV A", "NAME=VALUE"),
        ("ENV A=${B:1:2}", "after ${NAME"),
        ("RUN <<END", "no line `END`"),
        ("FROM --platform=linux/s390x base", "this host can run only"),
    ],
)
def test_a_mistake_is_named_with_its_line(line, problem):
    with pytest.raises(BadRequest, match="File, line 2") as refused:
        steps(line)
    assert problem in str(refused.value)


_PIECES = [
    "FROM ",
    "RUN ",
    "COPY ",
    "ENV ",
    "ARG ",
    "USER ",
    "\n",
    "\\",
    "a",
    "=",
    '"',
    "${",
    "}",
    "<<a",
    "[",
    " ",
    "--",
    "--mount=",
    "VOLUME ",
    "${a/",
    "#",
]


@given(st.lists(st.sampled_from(_PIECES), max_size=16))
def test_any_text_is_understood_or_clearly_refused(pieces):
    try:
        stage = last_stage("FROM base\n" + "".join(pieces))
    except BadRequest as error:
        assert str(error).startswith("File, line")
    else:
        assert stage.base.image is not None
