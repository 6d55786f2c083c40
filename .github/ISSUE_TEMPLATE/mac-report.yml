name: Report from a Mac
description: Tell us how mpsfix does on your Mac, whether or not anything went wrong.
body:
  - type: textarea
    id: bench
    attributes:
      label: Output of `mpsfix bench`
      description: >-
        It takes about ten minutes, downloads nothing, and includes the output of `mpsfix doctor`.
        Plug the Mac in and close other programs first. The output has no user name or home folder.
  - type: textarea
    id: own-run
    attributes:
      label: Your own run
      description: If you have tried mpsfix on your own script, say what it trains and paste the lines that start with `mpsfix:`.
