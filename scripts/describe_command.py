"""Writes the man page and the shells' completions in packaging/, from the command's own help."""

import re
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

NOTICE = "Made from `covey --help` by `make format`."
FLAG = re.compile(r"  (?:-(\w), )?--([\w-]+)(?: (\[?[A-Z]\S*))?(?:  +(.*))?")
# Values that the help names only in its prose.
WORDS = {"policy": "asha early-stopping", "gpu-memory": "auto"}


@dataclass
class Flag:
    letter: str | None
    name: str
    value: str | None
    meaning: str

    @property
    def takes(self) -> str | None:
        if self.value in ("FILE", "[FILE]", "PROGRAM"):
            return "file"
        return "folder" if self.value == "DIR" else self.value and "word"


@dataclass
class Command:
    name: str
    summary: str
    blocks: list[Flag | str]  # the help, line by line

    @property
    def flags(self) -> list[Flag]:
        flags = [block for block in self.blocks if isinstance(block, Flag)]
        return [*flags, Flag("h", "help", None, "show the options")]

    @property
    def takes_folder(self) -> bool:
        return "DIR" in self.blocks[0]


def ask(*arguments: str) -> str:
    program = Path(sysconfig.get_path("scripts"), "covey")
    return subprocess.check_output([program, *arguments], text=True)


def read_command(name: str, summary: str) -> Command:
    blocks: list[Flag | str] = []
    for line in ask(name, "--help").splitlines():
        if found := FLAG.fullmatch(line):
            blocks.append(Flag(found[1], found[2], found[3], found[4] or ""))
        elif line.startswith(" " * 10) and isinstance(blocks[-1], Flag):
            blocks[-1].meaning += " " + line.strip()
        else:
            blocks.append(line)
    return Command(name, summary, blocks)


def roff(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq")


def manual(commands: list[Command]) -> list[str]:
    lines = [f'.\\" {NOTICE}', f'.TH COVEY 1 "" "{ask("--version").strip()}"', ".nh", ".ad l"]
    lines += [".SH NAME", "covey \\- run many jobs on GPUs and cores"]
    lines += [".SH SYNOPSIS", ".B covey", "COMMAND [OPTION]..."]
    lines += [".TP", r"\fB\-\-help\fR", "show the commands, or the options of one"]
    lines += [".TP", r"\fB\-\-version\fR", "show the version"]
    for command in commands:
        lines.append(f'.SH "COVEY {command.name.upper()}"')
        in_list = False
        for block in command.blocks:
            if isinstance(block, Flag):
                letter = f"-{block.letter}, " if block.letter else ""
                lines += [".TP", f"\\fB{roff(f'{letter}--{block.name}')}\\fR {block.value or ''}"]
                lines.append(roff(block.meaning))
            else:
                lines += [".PP"] * (in_list or not block)
                is_example = block.startswith(("Usage", " "))
                words = roff(block.removeprefix("Usage: ").strip())
                lines += [f"\\fB{words}\\fR", ".br"] if is_example else [words] * bool(block)
            in_list = isinstance(block, Flag)
    return [line.rstrip() for line in lines]


def bash(commands: list[Command]) -> list[str]:
    offers = {"file": "-f", "folder": "-d"}
    lines = [
        f"# {NOTICE}",
        "_covey() {",
        "    local IFS=$' \\t\\n' word=$2 before=$3 offer=(-W \"\") earlier",
        '    for earlier in "${COMP_WORDS[@]:0:COMP_CWORD}"; do',
        "        if [[ $earlier == -- ]]; then",
        "            compopt -o default 2>/dev/null",
        "            return",
        "        fi",
        "    done",
        "    case $COMP_CWORD:${COMP_WORDS[1]}:$before:$word in",
        f'    1:*) offer=(-W "{" ".join(c.name for c in commands)} --help --version") ;;',
    ]
    for command in commands:
        names = " ".join(f"--{flag.name}" for flag in command.flags)
        lines.append(f'    *:{command.name}:*:-*) offer=(-W "{names}") ;;')
        for flag in filter(lambda flag: flag.takes, command.flags):
            offer = offers.get(flag.takes, f'-W "{WORDS.get(flag.name, "")}"')
            lines.append(f"    *:{command.name}:--{flag.name}:*) offer=({offer}) ;;")
        lines += [f"    *:{command.name}:*) offer=(-d) ;;"] * command.takes_folder
    return [
        *lines,
        "    esac",
        "    [[ ${offer[0]} == -W ]] || compopt -o filenames 2>/dev/null",
        '    mapfile -t COMPREPLY < <(compgen "${offer[@]}" -- "$word")',
        "}",
        "complete -F _covey covey",
    ]


def zsh(commands: list[Command]) -> list[str]:
    def quoted(text: str) -> str:
        return "'" + text.replace("'", "'\\''") + "'"

    actions = {"file": "_files", "folder": "_files -/"}
    lines = ["#compdef covey", f"# {NOTICE}", "if ((CURRENT == 2)); then", "    local commands=("]
    lines += [f"        {quoted(f'{c.name}:{c.summary}')}" for c in commands]
    lines += ["    )", "    _describe command commands", "    return", "fi"]
    lines += ["shift words", "((CURRENT--))", "case $words[1] in"]
    for command in commands:
        specs = []
        for flag in command.flags:
            meaning = re.sub(r"[\\\[\]:]", r"\\\g<0>", flag.meaning)
            words = f"({WORDS[flag.name]})" if flag.name in WORDS else " "
            optional = ":" * (flag.value == "[FILE]")
            value = f"{optional}:{flag.takes}:{actions.get(flag.takes, words)}" * bool(flag.takes)
            specs.append(f"*--{flag.name}[{meaning}]{value}")
        specs += ["1:run:_files -/"] * command.takes_folder
        specs += ["*::command:_normal"] * (command.name == "run")
        lines += [f"{command.name}) _arguments -S \\", *(f"    {quoted(s)} \\" for s in specs)]
        lines.append("    ;;")
    return [*lines, "esac"]


def fish(commands: list[Command]) -> list[str]:
    def quoted(text: str) -> str:
        return "'" + re.sub(r"[\\']", r"\\\g<0>", text) + "'"

    folders = "-a '(__fish_complete_directories)'"
    values = {None: "", "file": " -r -F", "folder": f" -x {folders}"}
    lines = [f"# {NOTICE}", "complete -c covey -f"]
    lines.append("complete -c covey -n 'contains -- -- (commandline -opc)' -F")
    for command in commands:
        summary = quoted(command.summary)
        lines.append(f"complete -c covey -n __fish_use_subcommand -a {command.name} -d {summary}")
        start = f"complete -c covey -n '__fish_seen_subcommand_from {command.name}'"
        for flag in command.flags:
            value = values.get(flag.takes, f" -x -a '{WORDS.get(flag.name, '')}'")
            lines.append(f"{start} -l {flag.name}{value} -d {quoted(flag.meaning)}")
        lines += [f"{start} {folders}"] * command.takes_folder
    return lines


def files() -> dict[str, str]:
    listed = re.findall(r"^  (\w+)  +(.*)", ask("--help"), re.MULTILINE)
    commands = [read_command(name, summary) for name, summary in listed]
    writers = {"1": manual, "bash": bash, "zsh": zsh, "fish": fish}
    return {f"covey.{kind}": "\n".join(write(commands)) + "\n" for kind, write in writers.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (Path(__file__).parent.parent / "packaging" / name).write_text(text)
