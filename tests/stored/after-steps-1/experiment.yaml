run: "echo result: v=1"
after: echo one
