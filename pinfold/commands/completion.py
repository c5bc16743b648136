"""`pinfold completion`: prints a shell's completion script, and answers that script's questions."""

import argparse
import os

from pinfold.completion import offer
from pinfold.errors import PinfoldError

# An answer is a line with its kind, a line with the index of a command's first word, and a line a word.
BASH = r"""
_pinfold() {
    local line answer=() current=${COMP_WORDS[COMP_CWORD]} words=("${COMP_WORDS[@]:1:COMP_CWORD-1}")
    [[ $current == = ]] && words+=(=) current=
    while IFS= read -r line; do answer+=("$line"); done \
        < <(pinfold completion --answer "${words[@]/#/:}" ":$current" 2>/dev/null)
    COMPREPLY=("${answer[@]:2}")
    if [[ ${answer[0]} == command ]] && declare -F _command_offset >/dev/null; then
        _command_offset $((answer[1] + 1))
    elif [[ ${answer[0]} == command ]] && ((answer[1] + 1 == COMP_CWORD)); then
        while IFS= read -r line; do COMPREPLY+=("$line"); done < <(compgen -c -- "$current")
    elif [[ ${answer[0]} == words ]]; then
        compopt +o default 2>/dev/null
    fi
    return 0
}
complete -o default -F _pinfold pinfold
"""

ZSH = r"""
#compdef pinfold
_pinfold() {
    local -a answer typed=("${(@)words[2,CURRENT-1]}")
    [[ $PREFIX == --*=* ]] && typed+=("${PREFIX%%=*}") && compset -P 1 '*='
    answer=("${(@f)$(pinfold completion --answer :${^typed} ":$PREFIX" 2>/dev/null)}")
    case $answer[1] in
        words) compadd -- "${(@)answer[3,-1]}" ;;
        files) _files ;;
        command)
            shift $((answer[2] + 1)) words
            ((CURRENT -= answer[2] + 1))
            _normal ;;
    esac
}
if [[ $funcstack[1] == _pinfold ]]; then _pinfold "$@"; else compdef _pinfold pinfold; fi
"""

FISH = r"""
function __pinfold_complete
    set -l typed (commandline -opc)[2..]
    set -l current "$(commandline -ct)"
    set -l answer (pinfold completion --answer :$typed ":$current" 2>/dev/null)
    switch "$answer[1]"
        case words
            string join \n -- $answer[3..]
        case files
            __fish_complete_path "$current"
        case command
            set -l command (string escape -- $typed[(math $answer[2] + 1)..]) $current
            complete -C "$command"
    end
end
complete -c pinfold -f -a '(__pinfold_complete)'
"""

SCRIPTS = {"bash": BASH, "zsh": ZSH, "fish": FISH}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", nargs="?", choices=SCRIPTS, help="print this shell's script")
    # Each word comes behind a colon, so that none is taken for an option here.
    parser.add_argument("--answer", nargs="+", help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    if arguments.answer:
        found = offer([word[1:] for word in arguments.answer], os.environ)
        print(found.kind, found.start, *found.words, sep="\n")
    elif arguments.shell:
        print(SCRIPTS[arguments.shell].strip())
    else:
        raise PinfoldError("name a shell: bash, zsh or fish.")
    return 0
