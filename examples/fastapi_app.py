"""A FastAPI application that works its own jobs.

export DATABASE_URL=postgresql+psycopg://...
uvicorn examples.fastapi_app:app
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import AsyncContext, AsyncQueueSession, JobMixin, JobQueue


class Base(DeclarativeBase):
    pass


class Document(Base):
    __tablename__ = "documents"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]
    words: Mapped[int | None]


class Job(JobMixin, Base):
    __tablename__ = "jobs"


engine = create_async_engine(os.environ["DATABASE_URL"])
Session = async_sessionmaker(engine, class_=AsyncQueueSession, expire_on_commit=False)
jobs = JobQueue(Job, Session)


@jobs.task
async def count_words(ctx: AsyncContext, document: Document) -> int:
    document.words = len(document.text.split())
    return document.words


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with jobs.worker():
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/documents", status_code=202)
async def upload(text: str) -> dict[str, int | None]:
    async with Session.begin() as session:
        session.add(document := Document(text=text))
        job = session.enqueue(count_words, document)
    return {"document": document.id, "job": job.id}


@app.get("/jobs/{job_id}")
async def job_status(job_id: int) -> dict[str, object]:
    async with Session() as session:
        job = await jobs.get(session, job_id)
    if job is None:
        raise HTTPException(404)
    return {"status": job.status, "result": job.result}
