from maiaray.cli.main import start

start()
