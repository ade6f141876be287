"""What a Containerfile means, with no image and no sandbox."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmpool import BadRequest
from vmpool.building import containerfile, words
from vmpool.building.stages import Interpreter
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
        ("RUN --mount=type=secret,id=a x", "does not support this --mount"),
        ("ADD https://example.com/a /", "the host downloads nothing"),
        ("COPY a", "where to"),
        ("COPY --chmod=u+x a b", "octal"),
        ('ENV A="b', "is not closed"),
        ("ENV A", "NAME=VALUE"),
        ("ENV A=${B%c}", "only ${A}"),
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
]


@given(st.lists(st.sampled_from(_PIECES), max_size=16))
def test_any_text_is_understood_or_clearly_refused(pieces):
    try:
        stage = last_stage("FROM base\n" + "".join(pieces))
    except BadRequest as error:
        assert str(error).startswith("File, line")
    else:
        assert stage.base.image is not None
