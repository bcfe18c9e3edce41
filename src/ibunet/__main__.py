from ibunet.cli.app import main

main()
