"""Prints docs/commands.md, from the texts that `--help` prints. `make docs` runs it."""

from collections import Counter

from typer.main import get_command

from stager.cli.app import build_app

INTRODUCTION = """\
# Commands

`make docs` generates this page from `--help`. Arguments and flags that several commands share are
described once, [at the end](#shared-arguments-and-flags)."""

# A group is what all commands with this flag have in common, less the groups before it.
GROUPS = {"common": "--json", "storage": "--concurrency", "selection": "--take"}


def commands(command, words=()):
    if hasattr(command, "commands"):
        for name, child in command.commands.items():
            yield from commands(child, (*words, name))
    else:
        yield " ".join(words), command


def help_lines(command):
    """{an argument's or a flag's line on the page: its long name}"""
    context = command.context_class(command)
    lines = {}
    for parameter in command.params:
        if record := parameter.get_help_record(context):
            written, text = record
            text = " ".join(text.removesuffix("[required]").split())
            lines[f"- `{written}`: {text}"] = max(parameter.opts, key=len)
    return lines


def flag_groups(all_lines):
    groups, grouped = {}, set()
    for title, flag in GROUPS.items():
        members = [lines for lines in all_lines if flag in lines.values()]
        groups[title] = [
            line
            for line, name in members[0].items()
            if name.startswith("-") and line not in grouped
            if all(line in lines for lines in members)
        ]
        grouped.update(groups[title])
    return groups


def section(name, command, groups, shared):
    lines = help_lines(command)
    arguments = command.collect_usage_pieces(command.context_class(command))[1:]
    usage = " ".join([name, *(argument.strip("{}") for argument in arguments)])
    whole = [title for title, group in groups.items() if lines.keys() >= set(group)]
    covered = {line for title in whole for line in groups[title]}
    others = [
        f"`{flag}`"
        for line, flag in lines.items()
        if line in shared and line not in covered and flag.startswith("-")
    ]
    return [
        f"## `{usage}`",
        " ".join(command.help.split()),
        "\n".join(line for line in lines if line not in shared),
        f"Shared flags: {', '.join(whole + others)}.",
    ]


def page():
    found = dict(commands(get_command(build_app([]))))
    all_lines = [help_lines(command) for command in found.values()]
    uses = Counter(line for lines in all_lines for line in lines)
    shared = [line for line, count in uses.items() if count > 1]
    groups = flag_groups(all_lines)
    grouped = {line for group in groups.values() for line in group}

    parts = [INTRODUCTION]
    for name, command in found.items():
        parts += section(name, command, groups, shared)
    parts.append("## Shared arguments and flags")
    for title, group in (groups | {"others": [x for x in shared if x not in grouped]}).items():
        parts += [f"### {title.capitalize()}", "\n".join(group)]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(page())
