from vmpool.monitor.main import main

main()
