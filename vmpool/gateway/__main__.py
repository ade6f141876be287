from vmpool.gateway.main import main

main()
