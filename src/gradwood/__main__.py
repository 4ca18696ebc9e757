from gradwood.cli import main

main()
