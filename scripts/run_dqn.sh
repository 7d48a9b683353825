#!/usr/bin/env bash
# Trains DQN on CartPole-v1, then scores the saved policy in a new process.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

usage() {
    cat <<'TEXT'
Usage: bash scripts/run_dqn.sh [--seed S] [--steps N] [--device CPU|GPU|Ascend] [--out DIR] [OPTION]...

Trains DQN on CartPole-v1, then loads the saved policy in a new process and prints its mean return.
Without --out, the run gets a new folder in runs/. A run that is in DIR already goes on.
Any other option of `msrl train` is passed to it, such as --engine graph or --overwrite.

The first start installs requirements.txt into .venv. PYTHON=... names an interpreter that has MindSpore.
TEXT
}

out=$root/runs/dqn-$(date +%Y%m%d-%H%M%S)-$$
start=--resume
device=CPU device_id='' engine=''
passed=()
while (($#)); do
    case $1 in
    -h | --help) usage && exit ;;
    --out=* | --device=* | --device-id=* | --engine=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --out | --device | --device-id | --engine)
        [[ -n ${2:-} ]] || fail "$1 needs a value."
        name=${1#--}
        printf -v "${name//-/_}" %s "$2"
        shift 2
        ;;
    --resume | --overwrite) start=$1 && shift ;;
    *) passed+=("$1") && shift ;;
    esac
done
where=("--device=$device" ${device_id:+"--device-id=$device_id"} ${engine:+"--engine=$engine"})

set_up requirements.txt
"$python" -m msrl train DQN CartPole-v1 "--out=$out" "$start" "${where[@]}" ${passed[@]+"${passed[@]}"}
exec "$python" "$root/scripts/load_and_eval.py" "${where[@]}" -- "$out"
