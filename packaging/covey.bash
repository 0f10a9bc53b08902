# Made from `covey --help` by `make format`.
_covey() {
    local IFS=$' \t\n' word=$2 before=$3 offer=(-W "") earlier
    for earlier in "${COMP_WORDS[@]:0:COMP_CWORD}"; do
        if [[ $earlier == -- ]]; then
            compopt -o default 2>/dev/null
            return
        fi
    done
    case $COMP_CWORD:${COMP_WORDS[1]}:$before:$word in
    1:*) offer=(-W "run devices ps logs cancel report doctor --help --version") ;;
    *:run:*:-*) offer=(-W "--grid --table --file --gpus --gpu-memory --jobs-per-gpu --cpus --timeout --retries --policy --maximize --minimize --grace --reduction --patience --max-jobs --dir --changed --seed --metric --print --json --quiet --dry-run --help") ;;
    *:run:--grid:*) offer=(-W "") ;;
    *:run:--table:*) offer=(-f) ;;
    *:run:--file:*) offer=(-f) ;;
    *:run:--gpus:*) offer=(-W "") ;;
    *:run:--gpu-memory:*) offer=(-W "auto") ;;
    *:run:--jobs-per-gpu:*) offer=(-W "") ;;
    *:run:--cpus:*) offer=(-W "") ;;
    *:run:--timeout:*) offer=(-W "") ;;
    *:run:--retries:*) offer=(-W "") ;;
    *:run:--policy:*) offer=(-W "asha early-stopping") ;;
    *:run:--maximize:*) offer=(-W "") ;;
    *:run:--minimize:*) offer=(-W "") ;;
    *:run:--grace:*) offer=(-W "") ;;
    *:run:--reduction:*) offer=(-W "") ;;
    *:run:--patience:*) offer=(-W "") ;;
    *:run:--max-jobs:*) offer=(-W "") ;;
    *:run:--dir:*) offer=(-d) ;;
    *:run:--changed:*) offer=(-W "") ;;
    *:run:--seed:*) offer=(-W "") ;;
    *:run:--metric:*) offer=(-W "") ;;
    *:devices:*:-*) offer=(-W "--json --help") ;;
    *:ps:*:-*) offer=(-W "--json --help") ;;
    *:ps:*) offer=(-d) ;;
    *:logs:*:-*) offer=(-W "--follow --help") ;;
    *:logs:*) offer=(-d) ;;
    *:cancel:*:-*) offer=(-W "--help") ;;
    *:cancel:*) offer=(-d) ;;
    *:report:*:-*) offer=(-W "--maximize --minimize --best --last --top --over --ungrouped --csv --json --html --tensorboard --follow --help") ;;
    *:report:--maximize:*) offer=(-W "") ;;
    *:report:--minimize:*) offer=(-W "") ;;
    *:report:--top:*) offer=(-W "") ;;
    *:report:--over:*) offer=(-W "") ;;
    *:report:--csv:*) offer=(-f) ;;
    *:report:--json:*) offer=(-f) ;;
    *:report:--html:*) offer=(-f) ;;
    *:report:--tensorboard:*) offer=(-d) ;;
    *:report:*) offer=(-d) ;;
    *:doctor:*:-*) offer=(-W "--python --help") ;;
    *:doctor:--python:*) offer=(-f) ;;
    esac
    [[ ${offer[0]} == -W ]] || compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(compgen "${offer[@]}" -- "$word")
}
complete -F _covey covey
