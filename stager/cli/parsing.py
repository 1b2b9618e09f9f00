"""Turns a function, and a group of declared options, into a command with flags."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from inspect import Parameter, signature
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from stager.cli.output import Output, is_quiet, reported_errors, set_verbosity
from stager.errors import UsageError
from stager.options import SWITCH, Option, declared, flag_of
from stager.redaction import redact

Function = Callable[..., Output | None]

COMMANDS: dict[str, tuple[Function, type | None]] = {}

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A container or prefix URL, a folder, a manifest, or a dataset as NAME:VERSION.",
    ),
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only results and errors.")]
Verbose = Annotated[
    int,
    typer.Option(
        "--verbose",
        "-v",
        count=True,
        show_default=False,
        help="Log each step and retry. -vv logs every request.",
    ),
]
_JSON = Option(SWITCH, None, "Print the result as one JSON object on stdout.", False, "--json")
_SHORT_FLAGS = {"--recursive": ("-r",), "--yes": ("-y",)}


def command(name: str, group: type | None) -> Callable[[Function], Function]:
    """Declare a command such as "cache list". The flags of `group` arrive as its `**options`.

    It also gets -q and -v, and with a `group` --json.
    """

    def declare(function: Function) -> Function:
        COMMANDS[name] = function, group
        return function

    return declare


def with_flags(function: Function, group: type | None) -> Callable[..., None]:
    """`function` with the signature from which Typer makes the flags."""
    known = declared(group) if group else {}
    options = {name: option for name, option in known.items() if option.help}
    own = signature(function).parameters

    @functools.wraps(function)
    def call(ctx: Any, quiet: bool, verbose: int, as_json: bool = False, **values: Any) -> None:
        with reported_errors(as_json):
            set_verbosity(quiet, verbose)
            if is_quiet() and "progress" in known:
                values["progress"] = False
            with ctx.command.recording_refusal():
                for key, option in options.items():
                    if values[key] is not None:
                        values[key] = option.kind.from_flag(values[key], flag_of(key, option))
            if "as_json" in own:  # it prints before it ends
                values["as_json"] = as_json
            output = function(**values)
        if output is not None:
            output.show(as_json)
            raise typer.Exit(output.exit_code)

    flags = {"as_json": _JSON} | options if group else {}
    parameters = [
        *(parameter for name, parameter in own.items() if name not in ("options", *flags)),
        *(_parameter(name, option) for name, option in flags.items()),
        Parameter("quiet", Parameter.KEYWORD_ONLY, default=False, annotation=Quiet),
        Parameter("verbose", Parameter.KEYWORD_ONLY, default=0, annotation=Verbose),
        Parameter("ctx", Parameter.KEYWORD_ONLY, annotation=typer.Context),
    ]
    vars(call)["__signature__"] = signature(function).replace(parameters=parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _parameter(name: str, option: Option) -> Parameter:
    flag = flag_of(name, option)
    if option.default is True:
        flag += f"/--no-{flag[2:]}"
    short = _SHORT_FLAGS.get(flag, ())
    described = typer.Option(flag, *short, metavar=option.metavar, help=option.help)
    hint: Any = option.kind.flag_type | None if option.default is None else option.kind.flag_type
    annotation = Annotated[hint, described]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._words = list(args)
        with self.recording_refusal():
            return super().parse_args(ctx, args)

    @contextlib.contextmanager
    def recording_refusal(self) -> Iterator[None]:
        """A command that fills folders leaves them not ready if it has a wrong flag."""
        try:
            yield
        except Exception as error:  # Typer does not export the class of its usage errors
            is_refused = getattr(error, "exit_code", None) == UsageError.exit_code
            is_trial = {"--dry-run", "--check"} & {*self._words}
            if (
                is_refused
                and self.name in ("download", "mount", "hook", "restore")
                and not is_trial
            ):
                from stager.node.refusals import record_refused_command

                record_refused_command(self.name, self._without_known_flags())
            raise

    def _without_known_flags(self) -> list[str]:
        takes_value = {
            flag: not getattr(item, "is_flag", False) and not getattr(item, "count", False)
            for item in self.params
            for flag in (*item.opts, *item.secondary_opts)
            if flag.startswith("-")
        }
        arguments, words = [], iter(self._words)
        for word in words:
            if word.partition("=")[0] not in takes_value:
                arguments.append(word)
            elif takes_value.get(word):
                next(words, None)
        return arguments


class Group(TyperGroup):
    """Typer's errors quote arguments, and a misplaced one may be a URL with its SAS."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _drop_braces(self)
        with _without_secrets():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _without_secrets():
            return super().invoke(ctx)


@contextlib.contextmanager
def _without_secrets() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Typer does not export the class of its usage errors
        if isinstance(message := getattr(error, "message", None), str):
            vars(error)["message"] = redact(message)
        raise


def _drop_braces(command: Any) -> None:
    """Typer would show a required argument as {SOURCE}."""
    for item in command.params:
        if isinstance(item, TyperArgument) and item.required and item.metavar:
            vars(item)["get_usage_pieces"] = lambda _, name=item.metavar: [name]
    for inner in getattr(command, "commands", {}).values():
        _drop_braces(inner)
