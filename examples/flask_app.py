"""A Flask-SQLAlchemy application, with its worker in a process of its own.

export DATABASE_URL=postgresql+psycopg://...
flask --app examples.flask_app run
sqla-queue worker examples.flask_app:jobs
"""

import os

from flask import Flask, current_app, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import JobMixin, JobQueue, enqueue


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    greeting: Mapped[str | None]


class Job(JobMixin, Base):
    __tablename__ = "jobs"


app = Flask(__name__)
app.config.update(SQLALCHEMY_DATABASE_URI=os.environ["DATABASE_URL"], GREETING="Welcome")
db = SQLAlchemy(app, model_class=Base)

with app.app_context():
    db.create_all()
    jobs = JobQueue(Job, db.engine)

jobs.around(lambda ctx: app.app_context())  # handlers can use current_app and render_template


@jobs.task
def welcome(user: User) -> None:
    user.greeting = f"{current_app.config['GREETING']}, {user.name}"


@app.post("/users")
def sign_up() -> tuple[dict[str, int], int]:
    db.session.add(user := User(name=request.form["name"]))
    enqueue(db.session, welcome, user)
    db.session.commit()
    return {"id": user.id}, 201
