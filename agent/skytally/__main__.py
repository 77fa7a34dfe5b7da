from skytally.cli.main import main

main()
