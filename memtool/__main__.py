from memtool.cli.main import main

main()
