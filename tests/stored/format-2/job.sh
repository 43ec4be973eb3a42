if [ "$1$MUSTER_ATTEMPT$RANK" = flaky01 ]; then exit 7; fi
if [ "$1$RANK" = large1 ]; then echo "CUDA out of memory. Tried to allocate 2.00 GiB"; exit 1; fi
for step in 1 2 3; do echo "step=$step loss=$((9 - step * $2)) step_time_ms=1$step"; done
echo score=0.5
