import { CreateBucketCommand, HeadBucketCommand, PutObjectCommand, S3Client } from "@aws-sdk/client-s3";
import type { S3Address } from "./s3-address.js";

// The pinned SDK would otherwise print a page about Node 20.
process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED = "true";

export function s3Client({ url, region, accessKeyId, secretAccessKey }: S3Address, maxAttempts = 3): S3Client {
  return new S3Client({
    endpoint: url,
    region,
    credentials: { accessKeyId, secretAccessKey },
    forcePathStyle: true,
    requestChecksumCalculation: "WHEN_REQUIRED",
    responseChecksumValidation: "WHEN_REQUIRED",
    maxAttempts,
  });
}

/** Makes the bucket, then stores `burst` objects at once with no retry. */
export async function probeS3(address: S3Address, burst: number): Promise<void> {
  const client = s3Client(address, 1);
  const deadline = () => ({ abortSignal: AbortSignal.timeout(30_000) });
  const Bucket = address.bucket;
  const put = (n: number) =>
    client.send(new PutObjectCommand({ Bucket, Key: `probe/${n}`, Body: "probe" }), deadline());
  try {
    await client.send(new HeadBucketCommand({ Bucket }), deadline()).catch((error) => {
      if (error.$metadata?.httpStatusCode !== 404) throw error;
      return client.send(new CreateBucketCommand({ Bucket }), deadline());
    });
    await put(0);
    await Promise.all(Array.from({ length: burst }, (_, n) => put(n)));
  } finally {
    client.destroy();
  }
}
