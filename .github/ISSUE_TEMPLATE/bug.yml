name: Something went wrong
description: An error, a different result, or a run that is slower or takes more memory with mpsfix.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: Say whether it also happens with `MPSFIX=0`. Paste any lines that start with `mpsfix:`. A short script helps most. For an error, run with `MPSFIX_STRICT=1` and paste the traceback.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of `mpsfix doctor`
      render: text
    validations:
      required: true
