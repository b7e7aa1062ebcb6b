#!/usr/bin/env bash
# Every check and figure that needs a GPU, the most useful first. Each part logs to OUT/PART.log, and resumes.
#
#     benchmarks/gpu.sh OUT [tests dreamer speed control pusht atari]
#
# PUSHT names the zarr folder of PushT's demonstrations. With TRY=1 each part shrinks to run on a CPU.
set -uo pipefail
out=$(realpath -m "${1:?Give a folder for the results}")
shift
cd "$(dirname "$0")/.."
mkdir -p "$out"
python=${PYTHON:-python}

if [ "${TRY:-}" ]; then
  smoke=(smoke=true) timed=(smoke=true env.steps=400) tasks=cup-catch-pixels games=(--games Alien) episodes=1
  diamond=(--updates 4 --set smoke=true)
else
  smoke=() timed=() tasks=pixels,crafter games=() episodes=200
  diamond=(--set training.compile=true)
fi

tests() { "$python" -m pytest -q tests/training/test_cuda.py; }

dreamer() {  # The second run starts with a warm compile cache.
  "$python" benchmarks/dreamer.py speed --set "${timed[@]}" &&
    "$python" benchmarks/dreamer.py speed --together 4 --set "${timed[@]}"
}

speed() {
  "$python" benchmarks/speed.py training transformer ${TRY:+--recipes video --set smoke=true} &&
    "$python" benchmarks/diamond.py updates "${diamond[@]}"
}

control() {  # The four runs share one host thread, so their environments step in processes of their own.
  "$python" -m dreamloom control100k "${smoke[@]}" env.parallel=true \
    --recipe dreamer --tasks $tasks --seeds 1 --jobs 4 --out "$out/control"
}

pusht() {
  "$python" benchmarks/pusht_human.py "${PUSHT:?}" --episodes $episodes --out "$out/pusht" ${TRY:+--set smoke=true}
}

atari() { "$python" -m dreamloom atari100k dreamer "${smoke[@]}" "${games[@]}" --seeds 1 --jobs 4 --out "$out/atari"; }

failed=0
for part in ${@:-tests dreamer speed control pusht atari}; do
  "$part" 2>&1 | tee "$out/$part.log" || failed=1
done
exit $failed
