from benchmarks.conversations.report import main

main()
