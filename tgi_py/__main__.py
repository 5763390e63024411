from tgi_py.cli.main import main

main()
