#compdef covey
# Made from `covey --help` by `make format`.
if ((CURRENT == 2)); then
    local commands=(
        'run:run a command for each point of a grid or row of a table, or a list of commands'
        'devices:show the GPUs, cores and memory that jobs may use'
        'ps:show the runs in progress, or the jobs of one run'
        'logs:print or follow what jobs wrote'
        'cancel:end some of a run'\''s jobs, or all'
        'report:rank a run'\''s jobs, and export them as CSV, JSON, a page or for TensorBoard'
        'doctor:check the set-up, and try covey'\''s own kernels on each GPU'
    )
    _describe command commands
    return
fi
shift words
((CURRENT--))
case $words[1] in
run) _arguments -S \
    '*--grid[a job for each value, and each combination; \[1,2\] is one value, \\, is a plain comma, and range(5) or range(0,1,0.1) gives its numbers]:word: ' \
    '*--table[a job for each row of a CSV or JSON Lines file; - is standard input]:file:_files' \
    '*--file[a job for each line, which /bin/sh runs; - is standard input]:file:_files' \
    '*--gpus[GPUs (default\: 1 if there are any, else 0)]:word: ' \
    '*--gpu-memory[share GPUs by memory, such as 3GB with CUDA'\''s context; auto measures it]:word:(auto)' \
    '*--jobs-per-gpu[share each GPU among at most N jobs]:word: ' \
    '*--cpus[cores (default\: an equal share)]:word: ' \
    '*--timeout[fail a job after TIME, such as 90, 15m or 2h]:word: ' \
    '*--retries[run a failed job up to N more times]:word: ' \
    '*--policy[asha or early-stopping, with one of the next two]:word:(asha early-stopping)' \
    '*--maximize[a higher METRIC is better]:word: ' \
    '*--minimize[a lower METRIC is better]:word: ' \
    '*--grace[asha\: the first step at which jobs are compared (default\: 1)]:word: ' \
    '*--reduction[asha\: one job in N goes on, for N times as long (default\: 4)]:word: ' \
    '*--patience[early-stopping\: stop after N steps without a new best]:word: ' \
    '*--max-jobs[at most N jobs at once (default\: what the GPUs hold, or one per core)]:word: ' \
    '*--dir[keep logs and results in DIR, and skip the jobs that are done there (default\: a new folder in ./covey-runs)]:folder:_files -/' \
    '*--changed[if the script or a file of a job that is done has changed\: error (the default), keep, or rerun]:word: ' \
    '*--seed[derive the jobs'\'' seeds from N]:word: ' \
    '*--metric[record the first group of each matching line, as in '\''loss=loss (\\S+)'\'']:word: ' \
    '*--print[print each job'\''s output when it ends]' \
    '*--json[print the jobs as a JSON array at the end]' \
    '*--quiet[show only failures and warnings]' \
    '*--dry-run[print the commands, and run nothing]' \
    '*--help[show the options]' \
    '*::command:_normal' \
    ;;
devices) _arguments -S \
    '*--json[print a JSON object, with sizes in bytes, and null for what is unknown]' \
    '*--help[show the options]' \
    ;;
ps) _arguments -S \
    '*--json[print a JSON array]' \
    '*--help[show the options]' \
    '1:run:_files -/' \
    ;;
logs) _arguments -S \
    '*--follow[go on printing until the job has ended]' \
    '*--help[show the options]' \
    '1:run:_files -/' \
    ;;
cancel) _arguments -S \
    '*--help[show the options]' \
    '1:run:_files -/' \
    ;;
report) _arguments -S \
    '*--maximize[rank by METRIC, highest first]:word: ' \
    '*--minimize[lowest first (default\: as the policy does, or by the metrics'\'' names)]:word: ' \
    '*--best[take each job'\''s best value (default under early stopping)]' \
    '*--last[take each job'\''s last value]' \
    '*--top[print N rows (default\: 20)]:word: ' \
    '*--over[rank the mean of the jobs that differ only in this setting, or in several, as in seed,split (default\: any named seed or fold)]:word: ' \
    '*--ungrouped[rank each job by itself]' \
    '*--csv[a row for each job, with its group'\''s mean, spread and count]::file:_files' \
    '*--json[the same, with every curve, attempt and copy]::file:_files' \
    '*--html[one page that needs no other file and no network]::file:_files' \
    '*--tensorboard[event files of all that was reported]:folder:_files -/' \
    '*--follow[keep these files current until the run has ended]' \
    '*--help[show the options]' \
    '1:run:_files -/' \
    ;;
doctor) _arguments -S \
    '*--python[the Python whose PyTorch to ask; by default the one beside covey, or python3]:file:_files' \
    '*--help[show the options]' \
    ;;
esac
