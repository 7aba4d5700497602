"""The shell code that installs and uninstalls completion.

Each asks `bench-runner -sc query=SHELL` about the line up to the cursor, and offers files if that prints nothing.
"""

INSTALL_LINES = {
    "bash": 'eval "$(bench-runner -sc install=bash)"',
    "zsh": 'eval "$(bench-runner -sc install=zsh)"',
    "fish": "bench-runner -sc install=fish | source",
}

_ZSH = r"""
_bench_runner() {
    local program=${(Q)words[1]}
    local line="${(j: :)words[1,CURRENT-1]} ${QIPREFIX}${PREFIX}"
    local -a found
    found=(${(f)"$(COMP_LINE=$line "${program/#\~/$HOME}" -sc query=zsh 2>/dev/null)"})
    if (( ! $#found )); then
        compset -P 1 '*='
        _files
        return
    fi
    local -a unfinished=(${(M)found:#*[=./]}) finished=(${found:#*[=./]})
    compadd -Q -S '' -a unfinished
    compadd -Q -a finished
    return 0
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i; }
compdef _bench_runner bench-runner
"""

# Hydra's manual has zsh's users install bash's completion, so that works too.
_BASH = r"""
if [ -n "${ZSH_VERSION-}" ]; then
    eval "$(bench-runner -sc install=zsh)"
else
    _bench_runner() {
        local program=${1:-bench-runner} line=${COMP_LINE:0:${COMP_POINT:-${#COMP_LINE}}} found
        # Readline replaces only $2, which is what follows the last = or : of the word.
        local word=${line##*[!\\] }
        local kept=${word%"${2-$word}"}
        kept=${kept//[\'\"]/}
        COMPREPLY=()
        while IFS= read -r found; do
            COMPREPLY+=("${found#"$kept"}")
        done < <(COMP_LINE=$line "${program/#\~/$HOME}" -sc query=bash 2>/dev/null)
        if [[ ${#COMPREPLY[@]} == 1 && ${COMPREPLY[0]} == *[=./] ]]; then
            compopt -o nospace 2>/dev/null
        fi
        return 0
    }
    complete -o default -F _bench_runner bench-runner
fi
"""

_FISH = r"""
function __bench_runner_complete
    set -l program (string replace -r '^~' $HOME -- (commandline -opc)[1])
    set -lx COMP_LINE (commandline -cp | string collect)
    set -l found ($program -sc query=fish 2>/dev/null)
    if set -q found[1]
        printf '%s\n' $found
    else
        complete -C "__bench_runner_no_such_command "(commandline -ct)
    end
end
complete -e -c bench-runner
complete -c bench-runner -f -a '(__bench_runner_complete)'
"""

_UNINSTALL_ZSH = "compdef -d bench-runner; unfunction _bench_runner"

INSTALL = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}
UNINSTALL = {
    "bash": f'if [ -n "${{ZSH_VERSION-}}" ]; then {_UNINSTALL_ZSH}; '
    "else complete -r bench-runner; unset -f _bench_runner; fi",
    "zsh": _UNINSTALL_ZSH,
    "fish": "complete -e -c bench-runner; functions -e __bench_runner_complete",
}
