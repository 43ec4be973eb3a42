from muster_workloads.attention_bench import main

main()
