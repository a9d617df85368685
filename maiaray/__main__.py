from maiaray.cli.main import main

main()
