# An OpenTelemetry Collector beside the job: traces go on to Jaeger, and metrics wait for Prometheus.
#
#   JAEGER_ENDPOINT=jaeger:4317 otelcol-contrib --config deploy/otel-collector.yml
#
# Both listeners are on loopback and have no authentication. For a job or a Prometheus on
# another host, give that listener an address on a network that you trust.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:4317
      http:
        endpoint: 127.0.0.1:4318

processors:
  batch: {}

exporters:
  otlp/jaeger:
    endpoint: ${env:JAEGER_ENDPOINT}
    tls:
      insecure: true # Plain text. Remove this where Jaeger has a certificate.
  # Scrape it with `honor_labels: true`, which keeps each process's own job and instance.
  prometheus:
    endpoint: 127.0.0.1:8889

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [batch]
      exporters: [otlp/jaeger]
    metrics:
      receivers: [otlp]
      processors: [batch]
      exporters: [prometheus]
