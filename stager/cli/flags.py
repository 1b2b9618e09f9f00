"""Turns a group of declared options into a command's flags."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stager.cli.output import Output, is_quiet, reported_errors
from stager.cli.verbosity import Quiet, Verbose, set_verbosity
from stager.errors import UsageError
from stager.options import SWITCH, Option, declared, flag_of

Command = Callable[..., Output | None]

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A container or prefix URL, a folder, a manifest, or a dataset as NAME:VERSION.",
    ),
]
_JSON = Option(SWITCH, None, "Print the result as one JSON object on stdout.", False, "--json")
_SHORT_FLAGS = {"--recursive": ("-r",), "--yes": ("-y",)}
_CONTEXT = inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
_VERBOSITY = [
    inspect.Parameter("quiet", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Quiet),
    inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=0, annotation=Verbose),
]


def _parameter(name: str, option: Option) -> inspect.Parameter:
    flag = flag_of(name, option)
    if option.default is True:
        flag += f"/--no-{flag[2:]}"
    short = _SHORT_FLAGS.get(flag, ())
    described = typer.Option(flag, *short, metavar=option.metavar, help=option.help)
    hint: Any = option.kind.flag_type | None if option.default is None else option.kind.flag_type
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option.default,
        annotation=Annotated[hint, described],
    )


class _Command(TyperCommand):
    """A `download`, `mount` or `hook` with a wrong one leaves its folders not ready."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._words = list(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class of its usage errors
            if getattr(error, "exit_code", None) == UsageError.exit_code:
                self.record_refusal()
            raise

    def record_refusal(self) -> None:
        is_trial = {"--dry-run", "--check"} & {*self._words}
        if self.name in ("download", "mount", "hook") and not is_trial:
            from stager.node.refusals import record_refused_command

            record_refused_command(self.name, self._arguments())

    def _arguments(self) -> list[str]:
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


def command(app: typer.Typer, group: type, name: str | None = None) -> Callable[[Command], Command]:
    """Make a command whose `**options` are the group's flags. It adds --json, -q and -v."""
    options = {name: option for name, option in declared(group).items() if option.help}

    def add(function: Command) -> Command:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(ctx: Any, as_json: bool, quiet: bool, verbose: int, **values: Any) -> None:
            with reported_errors(as_json):
                set_verbosity(quiet, verbose)
                if is_quiet() and "progress" in declared(group):
                    values["progress"] = False
                try:
                    for key, option in options.items():
                        if values[key] is not None:
                            values[key] = option.kind.from_flag(values[key], flag_of(key, option))
                except UsageError:
                    ctx.command.record_refusal()
                    raise
                if "as_json" in signature.parameters:  # it prints before it ends
                    values["as_json"] = as_json
                output = function(**values)
            if output is not None:
                output.show(as_json)
                raise typer.Exit(output.exit_code)

        flags = {"as_json": _JSON} | options
        parameters = [p for p in signature.parameters.values() if p.name not in ("options", *flags)]
        parameters += [_parameter(name, option) for name, option in flags.items()]
        parameters += [*_VERBOSITY, _CONTEXT]
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {item.name: item.annotation for item in parameters}
        return app.command(name, cls=_Command)(call)

    return add
