from llmsrv.cli.main import main

main()
