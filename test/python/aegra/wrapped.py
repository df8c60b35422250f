from fastapi import FastAPI

from coldthread.aegra import wrap_saver

wrap_saver()
app = FastAPI()
