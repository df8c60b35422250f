// Loaded before each test file, so it imports nothing from src: that would load modules before a test can mock them.
import { randomBytes } from "node:crypto";

export interface S3Address {
  /** The endpoint. */
  url: string;
  port: number;
  region: string;
  bucket: string;
  accessKeyId: string;
  secretAccessKey: string;
}

export function newS3Address(port: number): S3Address {
  return {
    url: `http://127.0.0.1:${port}`,
    port,
    region: "us-east-1",
    bucket: "coldthread-test",
    accessKeyId: "coldthread-test",
    secretAccessKey: randomBytes(16).toString("hex"),
  };
}

export function s3Environment(address: S3Address): Record<string, string> {
  return {
    AWS_ENDPOINT_URL: address.url,
    AWS_REGION: address.region,
    AWS_ACCESS_KEY_ID: address.accessKeyId,
    AWS_SECRET_ACCESS_KEY: address.secretAccessKey,
    AWS_EC2_METADATA_DISABLED: "true",
  };
}
