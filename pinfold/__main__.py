from pinfold.cli import main

raise SystemExit(main())
