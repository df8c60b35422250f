// The floor: only the moves that no archiver can avoid, one after another, with nothing compressed, hashed or checked.
// usage: node floor.mjs URL BUCKET OBJECTS BYTES   (S3 settings from the AWS_* environment)
import { randomBytes, randomUUID } from "node:crypto";
import { finished } from "node:stream/promises";
import { GetObjectCommand, PutObjectCommand, S3Client } from "@aws-sdk/client-s3";
import pg from "pg";
import copyStreams from "pg-copy-streams";

const [connectionString, Bucket, objects, bytes] = process.argv.slice(2);
const TABLES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"];
const s3 = new S3Client({ forcePathStyle: true, requestChecksumCalculation: "WHEN_REQUIRED" });
const db = new pg.Client(connectionString);
await db.connect();

for (const table of TABLES)
  await finished(db.query(copyStreams.to(`copy ${table} to stdout (format binary)`)).resume());

const Body = randomBytes(Math.ceil(bytes / objects));
let left = Number(objects);
await Promise.all(
  Array.from({ length: 32 }, async () => {
    while (left-- > 0) {
      const Key = randomUUID();
      await s3.send(new PutObjectCommand({ Bucket, Key, Body }));
      await (await s3.send(new GetObjectCommand({ Bucket, Key }))).Body.transformToByteArray();
    }
  }),
);

for (const table of TABLES) await db.query(`delete from ${table}`);
await db.end();
