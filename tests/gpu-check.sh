#!/usr/bin/env bash
# Runs `fuseval info --check`, the GPU tests, then the GPU benchmarks, within eight minutes. Its argument is an environment's bin folder.
set -uo pipefail
bin=$1
export PYTHONUNBUFFERED=1

# Runs a command until that many seconds after the start. An interrupted pytest still reports what it found.
until_second() {
  local left=$(($1 - SECONDS))
  ((left > 0)) || return 124
  timeout --foreground --signal INT --kill-after 10 "$left" "${@:2}"
}

check() {
  until_second 30 "$bin/fuseval" info --require triton || return
  until_second 120 "$bin/fuseval" info --check
  local checked=$?

  until_second 360 "$bin/python" -m pytest -m gpu -v -ra --tb=short
  local status=$?
  if ((status == 124)); then echo "The tests ran out of time. Run them all with: $bin/python -m pytest -m gpu"; fi

  ((status)) || status=$checked

  if ! until_second 400 "$bin/python" -c 'import ase, flowpde, pytest_benchmark, xnn' 2>/dev/null; then
    echo "The benchmarks are skipped: they need ase, flowpde, pytest-benchmark and xnns."
    return $status
  fi
  rm -f build/gpu.json
  until_second 440 "$bin/python" -m pytest benchmarks -m 'not (wide or published)' -k 'not (batch or command)' -v --tb=short \
    --device cuda --seconds 1 --benchmark-quiet --benchmark-json build/gpu.json
  case $? in
    0) ;;
    124) echo "The benchmarks ran out of time; those that finished follow." ;;
    *) status=1 ;;
  esac
  if [ -s build/gpu.json ]; then until_second 465 "$bin/python" benchmarks/results.py show build/gpu.json; fi
  return $status
}

check 2>&1 | tee gpu-check.txt
