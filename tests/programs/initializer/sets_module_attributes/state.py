name = "client"
options = {"verbose": False}
