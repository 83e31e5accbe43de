<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>io.writegate.tests</groupId>
  <artifactId>elect</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>io.kubernetes</groupId>
      <artifactId>client-java-extended</artifactId>
      <version>27.0.1</version>
    </dependency>
  </dependencies>
</project>
