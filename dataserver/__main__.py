from dataserver.cli import main

main()
